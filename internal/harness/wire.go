package harness

import (
	"net"
	"sync"
	"time"
)

const (
	packetSize = 64 << 10
	// packetsInFlight lets one connection fill a gigabit link with a 20 ms round trip.
	packetsInFlight = 48
)

var packetBuffers = sync.Pool{New: func() any { return new([packetSize]byte) }}

// wire carries one direction of one connection. It delivers each packet at the packet's due time.
type wire struct {
	link      *Link
	way       direction
	packets   chan packet
	delivered chan struct{}
}

type packet struct {
	buffer *[packetSize]byte
	size   int
	due    time.Time
}

func (l *Link) newWire(way direction, to net.Conn) *wire {
	w := &wire{link: l, way: way, packets: make(chan packet, packetsInFlight), delivered: make(chan struct{})}
	go func() {
		defer close(w.delivered)
		defer to.Close()
		for p := range w.packets {
			time.Sleep(time.Until(p.due))
			// Ignore errors: a closed connection also ends the other direction, which stops the sender.
			_, _ = to.Write(p.buffer[:p.size])
			packetBuffers.Put(p.buffer)
		}
	}()
	return w
}

func (w *wire) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		buffer := packetBuffers.Get().(*[packetSize]byte)
		size := copy(buffer[:], rest)
		w.packets <- packet{buffer, size, w.link.send(w.way, size)}
		rest = rest[size:]
	}
	return len(data), nil
}

// close delivers the packets in flight, and then closes the receiving connection.
func (w *wire) close() {
	close(w.packets)
	<-w.delivered
}
