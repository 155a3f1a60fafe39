package main

import (
	"bufio"
	"bytes"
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

// patience bounds one order to a client.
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
	packages := []string{"./kfake", "./links"}
	for _, c := range b.clients {
		if dir := "./clients/" + c.program; c.program != java.program && !slices.Contains(packages, dir) {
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

// worker is a client's process.
type worker struct {
	client
	*process
	answers *json.Decoder
}

func (b *bench) hire(ctx context.Context, c client) (*worker, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(b.bin, c.program))
	if c.program == java.program {
		cmd = exec.CommandContext(ctx, "java", "-Xmx1g", "-XX:-UsePerfData", "-cp", b.classpath, "clients/java/Client.java")
	}
	p, err := spawn(cmd)
	if err != nil {
		return nil, err
	}
	return &worker{c, p, json.NewDecoder(p.stdout)}, nil
}

// do has the worker carry out its orders. It calls ready if the worker says that
// it is. After an error the worker is gone.
func (w *worker) do(spec job.Spec, ready func() error) (job.Result, error) {
	watchdog := time.AfterFunc(patience, func() { _ = w.cmd.Process.Kill() })
	defer watchdog.Stop()
	spec.Variant = w.variant
	err := json.NewEncoder(w.stdin).Encode(spec)
	for err == nil {
		var res job.Result
		if err = w.answers.Decode(&res); err == nil && !res.Ready {
			return res, nil
		} else if err == nil {
			err = ready()
		}
	}
	if !watchdog.Stop() {
		err = fmt.Errorf("no result in %v", patience)
	}
	return job.Result{}, w.failure(fmt.Errorf("%s, %s: %w", w.name, spec.Mode, err))
}

// read is do for orders to read all of a topic, which is checked.
func (w *worker) read(t *topic, spec job.Spec, ready func() error) (job.Result, error) {
	res, err := w.do(spec, ready)
	if err != nil {
		return res, err
	}
	if err := t.verify(res, spec.Deep); err != nil {
		return res, fmt.Errorf("%s, %s: %w", w.name, spec.Mode, err)
	}
	return res, nil
}

// run is do in a process of its own.
func (b *bench) run(ctx context.Context, c client, spec job.Spec, ready func() error) (job.Result, error) {
	w, err := b.hire(ctx, c)
	if err != nil {
		return job.Result{}, err
	}
	defer w.stop()
	return w.do(spec, ready)
}

// read is [worker.read] in a process of its own.
func (b *bench) read(ctx context.Context, c client, t *topic, spec job.Spec, ready func() error) (job.Result, error) {
	w, err := b.hire(ctx, c)
	if err != nil {
		return job.Result{}, err
	}
	defer w.stop()
	return w.read(t, spec, ready)
}
