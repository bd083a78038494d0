package protocol

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// SourceFunc returns a reader of a blob's ranges. Each read returns as soon as the range's first byte has arrived.
type SourceFunc func(blob digest.Digest) fetch.Source

// DownloadFunc writes a whole blob to dest, and fails unless it matches its digest.
type DownloadFunc func(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error

// hurry raises a background range request to urgent priority. The argument is the ticket that the server sent with
// that request.
const hurry Method[string, Nothing] = "/hurry"

// tickets maps the tickets of recent background range requests to their priorities. A hurry call can arrive before
// the request that it refers to, so either of the two may create the entry.
type tickets struct {
	*lru.Cache[string, *ranges.Priority]
}

func (t tickets) priorityOf(ticket string) *ranges.Priority {
	if ticket == "" {
		return nil
	}
	priority := ranges.NewPriority()
	if earlier, found, _ := t.PeekOrAdd(ticket, priority); found {
		return earlier
	}
	return priority
}

// HandleBlobs registers the daemon's handlers for the requests of a [BlobSource].
func HandleBlobs(mux *http.ServeMux, source SourceFunc, download DownloadFunc) {
	const maxTickets = 1 << 12
	var background tickets
	background.Cache, _ = lru.New[string, *ranges.Priority](maxTickets) // the size is positive
	hurry.Handle(mux, func(_ context.Context, ticket string) (Nothing, error) {
		background.priorityOf(ticket).Raise()
		return Nothing{}, nil
	})
	handleDownload(mux, "/range/{blob}/{offset}/{length}", func(r *http.Request) (io.ReadCloser, error) {
		offset, offsetErr := strconv.ParseInt(r.PathValue("offset"), 10, 64)
		length, lengthErr := strconv.ParseInt(r.PathValue("length"), 10, 64)
		blob, blobErr := digest.Parse(r.PathValue("blob"))
		if err := errors.Join(offsetErr, lengthErr, blobErr); err != nil {
			return nil, err
		}
		ticket := r.URL.Query().Get("ticket")
		defer background.Remove(ticket)
		return source(blob).ReadRange(ranges.WithPriority(r.Context(), background.priorityOf(ticket)), offset, length)
	})
	mux.HandleFunc("/whole/{blob}/{size}", func(w http.ResponseWriter, r *http.Request) {
		size, sizeErr := strconv.ParseInt(r.PathValue("size"), 10, 64)
		blob, blobErr := digest.Parse(r.PathValue("blob"))
		w.Header().Set("Trailer", causeTrailer)
		err := errors.Join(sizeErr, blobErr)
		if err == nil {
			err = download(ranges.InBackground(r.Context()), blob, size, w)
		}
		if err != nil {
			w.Header().Set(causeTrailer, encodeError(err))
		}
	})
}

// BlobSource lets the FUSE server read one blob by requesting the data from the daemon.
type BlobSource struct {
	Daemon Peer
	Blob   digest.Digest
}

// ReadRange implements fetch.Source.
func (s BlobSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	path := fmt.Sprintf("/range/%s/%d/%d", s.Blob, offset, length)
	if priority := ranges.PriorityOf(ctx); !priority.IsUrgent() {
		ticket, answered := rand.Text(), make(chan struct{})
		path += "?ticket=" + ticket
		defer close(answered)
		go func() {
			select {
			case <-priority.Raised():
				_, _ = hurry.Call(ctx, s.Daemon, ticket) // if the daemon is gone, the range request fails too
			case <-answered:
			}
		}()
	}
	return s.Daemon.download(ctx, path, nil)
}

// ReadWhole downloads the whole blob. The reader returns io.EOF only after the daemon has verified the blob.
func (s BlobSource) ReadWhole(ctx context.Context, size int64) (io.ReadCloser, error) {
	return s.Daemon.download(ctx, fmt.Sprintf("/whole/%s/%d", s.Blob, size), nil)
}
