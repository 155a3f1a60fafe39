package slowlink

import (
	"context"
	"net"
	"sync"
	"time"
)

// maxPackets bounds the packets that are under way in one direction of a connection.
const maxPackets = 1024

// packet is data on its way. One with no data closes the connection.
type packet struct {
	data    []byte
	arrival time.Time
}

// relay carries one connection until either end, or the network, closes it.
func (n *Network) relay(addr string, client, broker net.Conn) {
	ctx, hangUp := context.WithCancel(n.ctx)
	defer hangUp()
	requests, replies := make(chan packet, maxPackets), make(chan packet, maxPackets)
	oneWay := func(int) (start, arrival time.Time) {
		return time.Now(), time.Now().Add(n.shapeOf(addr).RoundTrip / 2)
	}
	booked := func(size int) (start, arrival time.Time) { return n.book(addr, size) }

	var pumps sync.WaitGroup
	pumps.Go(func() { n.send(ctx, addr, client, requests, oneWay) })
	pumps.Go(func() { n.send(ctx, addr, broker, replies, booked) })
	pumps.Go(func() { arrive(ctx, requests, broker); hangUp() })
	pumps.Go(func() { arrive(ctx, replies, client); hangUp() })
	<-ctx.Done()
	_ = client.Close()
	_ = broker.Close()
	pumps.Wait()
}

// send cuts what it reads into packets. It keeps one packet waiting for the link,
// or the shape's Queue, so that connections take turns.
func (n *Network) send(ctx context.Context, addr string, from net.Conn, to chan<- packet, schedule func(size int) (start, arrival time.Time)) {
	buf := make([]byte, Shape{}.packetBytes())
	for {
		// Any error ends the stream, with the next read if this one brought data.
		size, _ := from.Read(buf[:n.shapeOf(addr).packetBytes()])
		start, arrival := schedule(size)
		select {
		case to <- packet{append([]byte(nil), buf[:size]...), arrival}:
		case <-ctx.Done():
			return
		}
		if size == 0 || !sleepUntil(ctx, start.Add(-n.shapeOf(addr).Queue)) {
			return
		}
	}
}

// arrive writes each packet when it is due, until the sender has closed.
func arrive(ctx context.Context, from <-chan packet, to net.Conn) {
	for {
		select {
		case p := <-from:
			if !sleepUntil(ctx, p.arrival) || len(p.data) == 0 {
				return
			}
			// If this end has closed, the other direction brings the news.
			_, _ = to.Write(p.data)
		case <-ctx.Done():
			return
		}
	}
}

// sleepUntil reports false if ctx ended first.
func sleepUntil(ctx context.Context, at time.Time) bool {
	wait := time.Until(at)
	if wait <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
