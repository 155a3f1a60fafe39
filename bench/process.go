package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/kloop/kloop/bench/internal/job"
)

// patience bounds one client process.
const patience = 90 * time.Second

// process is a child that ends when its standard input is closed, and so never
// outlives the benchmark.
type process struct {
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	stdout *bufio.Reader
	stderr bytes.Buffer
}

func spawn(cmd *exec.Cmd) (p *process, err error) {
	p = &process{cmd: cmd}
	cmd.Stderr, cmd.WaitDelay = &p.stderr, 10*time.Second
	if p.stdin, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	p.stdout = bufio.NewReader(stdout)
	return p, cmd.Start()
}

func (p *process) stop() {
	_ = p.stdin.Close()
	_ = p.cmd.Wait() // its answer has been read, or its failure is being reported
}

// failure stops the process and adds what it said to err.
func (p *process) failure(err error) error {
	p.stop()
	return fmt.Errorf("%w\n%s", err, bytes.TrimSpace(p.stderr.Bytes()))
}

// build compiles the broker and the clients' programs. Each has its own binary,
// so that none carries another's start-up work or cgo.
func (b *bench) build(ctx context.Context) error {
	packages := []string{"./kfake"}
	for _, c := range b.clients {
		if dir := "./clients/" + c.program; !slices.Contains(packages, dir) {
			packages = append(packages, dir)
		}
	}
	cmd := exec.CommandContext(ctx, "go", append([]string{"build", "-buildvcs=false", "-o", b.bin + "/"}, packages...)...)
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("build the clients: %w", err)
	}
	return nil
}

// run gives a client its orders in a new process. It calls ready if the client
// says that it is.
func (b *bench) run(ctx context.Context, c client, spec job.Spec, ready func() error) (job.Result, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("it did not finish in %v", patience))
	defer cancel()
	p, err := spawn(exec.CommandContext(ctx, filepath.Join(b.bin, c.program)))
	if err != nil {
		return job.Result{}, err
	}
	spec.Variant = c.variant
	err = json.NewEncoder(p.stdin).Encode(spec)
	for answers := json.NewDecoder(p.stdout); err == nil; {
		var res job.Result
		if err = answers.Decode(&res); err == nil && !res.Ready {
			p.stop()
			return res, nil
		} else if err == nil {
			err = ready()
		}
	}
	return job.Result{}, p.failure(cmp.Or(context.Cause(ctx), err))
}

// read is run for a client that reads all of a topic, which is checked.
func (b *bench) read(ctx context.Context, c client, t *topic, spec job.Spec, ready func() error) (job.Result, error) {
	res, err := b.run(ctx, c, spec, ready)
	if err == nil {
		err = t.verify(res, spec.Deep)
	}
	if err != nil {
		err = fmt.Errorf("%s, %s: %w", c.name, spec.Mode, err)
	}
	return res, err
}
