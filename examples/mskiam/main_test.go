package main

import (
	"context"
	"encoding/base64"
	"net/url"
	"strings"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The keys are static and AWS's default chain is never loaded, so nothing here
// asks any address but the embedded cluster's.
func TestJavasIAMFileSignsInWithASignedToken(t *testing.T) {
	c := cluster.Fake(t, cluster.Nodes(1))
	topic := c.Topic(1)
	c.Fill(topic, 1)
	// kfake has no OAUTHBEARER, so accept each login here and examine it afterwards.
	for _, key := range []kmsg.Key{kmsg.SASLHandshake, kmsg.SASLAuthenticate} {
		c.Kfake().ControlKey(key.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
			c.Kfake().KeepControl()
			return req.ResponseKind(), nil, true
		})
	}
	file := strings.NewReader("bootstrap.servers=" + c.Bootstrap() + `
group.id=billing
security.protocol=SASL_PLAINTEXT
sasl.mechanism=AWS_MSK_IAM
sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;
sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler`)
	account := aws.Config{Region: "eu-west-1", Credentials: credentials.NewStaticCredentialsProvider("TESTKEY", "test-secret", "")}

	ctx, stop := context.WithCancel(c.Context())
	defer stop()
	var out cluster.Output
	ended := make(chan error, 1)
	go func() { ended <- run(ctx, file, account, topic, &out) }()
	c.Await("a record", func() bool { return out.String() != "" || len(ended) > 0 })
	stop()
	require.NoError(t, <-ended)
	require.Equal(t, "0@0 \"0@0\"\n", out.String())

	require.Equal(t, "OAUTHBEARER", cluster.Sent[*kmsg.SASLHandshakeRequest](c.Requests())[0].Mechanism)
	login := string(cluster.Sent[*kmsg.SASLAuthenticateRequest](c.Requests())[0].SASLAuthBytes)
	token, err := base64.RawURLEncoding.DecodeString(strings.Trim(strings.TrimPrefix(login, "n,,\x01auth=Bearer "), "\x01"))
	require.NoError(t, err)
	signed, err := url.Parse(string(token))
	require.NoError(t, err)
	require.Equal(t, "kafka-cluster:Connect", signed.Query().Get("Action"))
	require.Regexp(t, `^TESTKEY/\d+/eu-west-1/kafka-cluster/`, signed.Query().Get("X-Amz-Credential"))
	require.NotEmpty(t, signed.Query().Get("X-Amz-Signature"))
}
