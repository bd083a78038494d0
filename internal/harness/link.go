package harness

import (
	"io"
	"net"
	"sync"
	"time"
)

// Shape is the latency and bandwidth of a simulated network. The zero Shape adds no delay and no limit.
type Shape struct {
	RoundTrip time.Duration
	// BitsPerSecond is the bandwidth in each direction. All connections share it.
	BitsPerSecond int64
}

// Traffic is the bytes and requests that have crossed a Link.
type Traffic struct {
	BytesDown, BytesUp int64
	Requests           []Request
}

// ContentReads counts the gRPC calls that read a builder's blobs.
func (t Traffic) ContentReads() (calls int) {
	for _, request := range t.Requests {
		if request.URI == "/containerd.services.content.v1.Content/Read" {
			calls++
		}
	}
	return calls
}

// Request is one HTTP request. A gRPC call appears as a POST whose URI is the method's full name.
type Request struct {
	Method, URI, Range string
	Time               time.Time
}

// Link relays TCP connections on loopback. It simulates latency and bandwidth, and counts the traffic.
type Link struct {
	mu        sync.Mutex
	shape     Shape
	traffic   Traffic
	busyUntil [2]time.Time // per direction
	listeners []net.Listener
}

type direction int

const (
	up direction = iota
	down
)

// SetShape sets the latency and bandwidth for all data that is sent from now on.
func (l *Link) SetShape(shape Shape) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shape = shape
}

// TakeTraffic returns the traffic since the previous call.
func (l *Link) TakeTraffic() (traffic Traffic) {
	l.mu.Lock()
	defer l.mu.Unlock()
	traffic, l.traffic = l.traffic, Traffic{}
	return traffic
}

// Relay returns a new address whose connections are forwarded to server over the link.
func (l *Link) Relay(server string) (string, error) {
	address, err := FreeAddress()
	if err != nil {
		return "", err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", err
	}
	l.listeners = append(l.listeners, listener)
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go l.carry(client, server)
		}
	}()
	return address, nil
}

// Close stops accepting connections.
func (l *Link) Close() {
	for _, listener := range l.listeners {
		_ = listener.Close()
	}
}

func (l *Link) carry(client net.Conn, address string) {
	defer client.Close()
	l.mu.Lock()
	handshake := l.shape.RoundTrip
	l.mu.Unlock()
	time.Sleep(handshake)
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	defer server.Close()
	go func() {
		toServer := l.newWire(up, server)
		defer toServer.close()
		watchRequests(io.TeeReader(client, toServer), l.log)
	}()
	toClient := l.newWire(down, client)
	defer toClient.close()
	_, _ = io.CopyBuffer(toClient, struct{ io.Reader }{server}, make([]byte, packetSize))
}

func (l *Link) log(request Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.traffic.Requests = append(l.traffic.Requests, request)
}

// send counts size bytes, and returns the time at which they are due at the other end.
func (l *Link) send(way direction, size int) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if way == up {
		l.traffic.BytesUp += int64(size)
	} else {
		l.traffic.BytesDown += int64(size)
	}
	sent := time.Now()
	if l.shape.BitsPerSecond > 0 {
		if l.busyUntil[way].After(sent) {
			sent = l.busyUntil[way]
		}
		sent = sent.Add(time.Duration(int64(size) * 8 * int64(time.Second) / l.shape.BitsPerSecond))
		l.busyUntil[way] = sent
	}
	return sent.Add(l.shape.RoundTrip / 2)
}
