package main

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// proxy puts slow links between one client and the brokers.
type proxy struct {
	network   *slowlink.Network
	listeners []net.Listener
	running   sync.WaitGroup

	fetched    sync.Once
	firstFetch time.Time // read it after close
}

// newProxy listens on the addresses that the brokers advertise. It must be closed.
func newProxy(ctx context.Context, shape slowlink.Shape, advertised, brokers []string) (*proxy, error) {
	shape.Queue = 4 * time.Millisecond
	p := &proxy{network: slowlink.New(new(net.Dialer).DialContext, shape)}
	for i, addr := range advertised {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
		if err != nil {
			p.close()
			return nil, err
		}
		p.listeners = append(p.listeners, listener)
		p.running.Go(func() {
			for {
				client, err := listener.Accept()
				if err != nil {
					return
				}
				p.running.Go(func() { p.carry(ctx, client, brokers[i]) })
			}
		})
	}
	return p, nil
}

// close waits for the connections, so the client must have ended.
func (p *proxy) close() {
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
	p.running.Wait()
	p.network.Close()
}

func (p *proxy) carry(ctx context.Context, client net.Conn, addr string) {
	defer client.Close()
	broker, err := p.network.Dial(ctx, "tcp", addr)
	if err != nil {
		return // the client sees its connection close
	}
	defer broker.Close()
	p.running.Go(func() {
		defer client.Close()
		_, _ = io.CopyBuffer(struct{ io.Writer }{client}, broker, make([]byte, 64<<10))
	})
	for p.passRequest(client, broker) == nil {
	}
}

// passRequest copies one request, and notes when the first fetch was sent.
func (p *proxy) passRequest(client io.Reader, broker io.Writer) error {
	var length [4]byte
	if _, err := io.ReadFull(client, length[:]); err != nil {
		return err
	}
	request := append(length[:], make([]byte, binary.BigEndian.Uint32(length[:]))...)
	if _, err := io.ReadFull(client, request[len(length):]); err != nil {
		return err
	}
	if kmsg.Key(binary.BigEndian.Uint16(request[len(length):])) == kmsg.Fetch {
		p.fetched.Do(func() { p.firstFetch = time.Now() })
	}
	_, err := broker.Write(request)
	return err
}
