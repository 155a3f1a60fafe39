// Mskiam prints a topic of an Amazon MSK cluster that uses IAM access control,
// until Ctrl-C. It takes the client.properties file that Java's tools use, and
// finds AWS credentials as every AWS program does.
//
//	go run . -F client.properties -region eu-west-1 -topic orders
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"

	"github.com/aws/aws-msk-iam-sasl-signer-go/signer"
	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"

	"github.com/kloop/kloop"
)

func main() {
	path := flag.String("F", "client.properties", "a `file` with bootstrap.servers, group.id and the security settings")
	region := flag.String("region", "", "the cluster's AWS `region`, if it is not the one in AWS_REGION")
	topic := flag.String("topic", "orders", "the `topic` to read")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	file, err := os.Open(*path)
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	account, err := config.LoadDefaultConfig(ctx, config.WithRegion(*region))
	if err != nil {
		log.Fatal(err)
	}
	if err := run(ctx, file, account, *topic, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, file io.Reader, account aws.Config, topic string, out io.Writer) (err error) {
	if account.Region == "" {
		return errors.New("pass -region, or set AWS_REGION")
	}
	props, err := kloop.ReadProperties(file)
	if err != nil {
		return err
	}
	// Signing is local, and the SDK caches the credentials, so the token needs no cache.
	iam := kloop.WithOAuthToken(func(ctx context.Context) (string, error) {
		token, _, err := signer.GenerateAuthTokenFromCredentialsProvider(ctx, account.Region, account.Credentials)
		return token, err
	})
	c, err := kloop.NewConsumer(props.Brokers, append(props.Options, iam)...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()

	sub, err := c.Subscribe(ctx, []string{topic})
	if err != nil {
		return err
	}
	for rec, err := range sub.Records(ctx) {
		if errors.Is(err, context.Canceled) {
			break
		} else if err != nil {
			return err
		}
		fmt.Fprintf(out, "%d@%d %q\n", rec.Partition, rec.Offset, rec.Value)
	}
	return nil
}
