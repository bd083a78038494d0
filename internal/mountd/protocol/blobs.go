package protocol

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"net/http"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// SourceFunc returns a reader of a blob's ranges. Each read returns as soon as the range's first byte has arrived.
type SourceFunc func(blob digest.Digest) fetch.Source

// DownloadFunc writes a whole blob to dest, and fails unless it matches its digest.
type DownloadFunc func(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error

// The calls of a BlobSource.
const (
	readRange Stream[rangeRequest] = "/range"
	readWhole Stream[rangeRequest] = "/whole"
	// makeUrgent raises the priority of the background range request that has a ticket.
	makeUrgent Action[string] = "/make-urgent"
)

type rangeRequest struct {
	Blob           digest.Digest
	Offset, Length int64
	// Ticket is empty for an urgent request.
	Ticket string
}

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// HandleBlobs registers the daemon's handlers for the requests of a [BlobSource].
func HandleBlobs(mux *http.ServeMux, source SourceFunc, download DownloadFunc) {
	const maxTickets = 1 << 12
	tickets, _ := lru.New[string, *ranges.Priority](maxTickets) // the size is positive
	// A makeUrgent call can arrive before the request that it refers to, so either of the two may create the entry.
	priorityOf := func(ticket string) *ranges.Priority {
		fresh := ranges.NewPriority()
		earlier, _, _ := tickets.PeekOrAdd(ticket, fresh)
		return cmp.Or(earlier, fresh)
	}
	makeUrgent.Handle(mux, func(_ context.Context, ticket string) error {
		priorityOf(ticket).Raise()
		return nil
	})
	readRange.Handle(mux, func(ctx context.Context, request rangeRequest, w io.Writer) error {
		if err := request.Blob.Validate(); err != nil {
			return err
		}
		if request.Ticket != "" {
			ctx = ranges.WithPriority(ctx, priorityOf(request.Ticket))
			defer tickets.Remove(request.Ticket)
		}
		body, err := source(request.Blob).ReadRange(ctx, request.Offset, request.Length)
		if err != nil {
			return err
		}
		defer body.Close()
		buffer := copyBuffers.Get().(*[128 << 10]byte)
		defer copyBuffers.Put(buffer)
		_, err = io.CopyBuffer(w, body, buffer[:])
		return err
	})
	readWhole.Handle(mux, func(ctx context.Context, request rangeRequest, w io.Writer) error {
		if err := request.Blob.Validate(); err != nil {
			return err
		}
		return download(ranges.InBackground(ctx), request.Blob, request.Length, w)
	})
}

// BlobSource lets the FUSE server read one blob by requesting the data from the daemon.
type BlobSource struct {
	Daemon Peer
	Blob   digest.Digest
}

// ReadRange implements fetch.Source.
func (s BlobSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	request := rangeRequest{Blob: s.Blob, Offset: offset, Length: length}
	if priority := ranges.PriorityOf(ctx); !priority.IsUrgent() {
		request.Ticket = rand.Text()
		answered := make(chan struct{})
		defer close(answered)
		go func() {
			select {
			case <-priority.Raised():
				_ = makeUrgent.Call(ctx, s.Daemon, request.Ticket) // if the daemon is gone, the range request fails too
			case <-answered:
			}
		}()
	}
	return readRange.Call(ctx, s.Daemon, request)
}

// ReadWhole downloads the whole blob. The reader returns io.EOF only after the daemon has verified the blob.
func (s BlobSource) ReadWhole(ctx context.Context, size int64) (io.ReadCloser, error) {
	return readWhole.Call(ctx, s.Daemon, rangeRequest{Blob: s.Blob, Length: size})
}
