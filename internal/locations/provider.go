package locations

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/content"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

var providerCount atomic.Int64

// OfProvider returns a Location for blobs that only one of BuildKit's providers can reach. host names the
// server in messages.
func OfProvider(provider content.Provider, host string) *Location {
	open := func(ctx context.Context, desc ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
		blob, err := provider.ReaderAt(ctx, desc)
		if err != nil {
			return nil, refuseUnlessTemporary(err)
		}
		offset, length := request.Offset, request.Length
		body := bufio.NewReader(refusingReader{io.NewSectionReader(blob, offset, length)})
		if _, err := body.Peek(1); offset > 0 && err != nil && !isTemporary(err) { // some can only read from offset 0
			body.Reset(refusingReader{io.NewSectionReader(blob, 0, offset+length)})
			if _, err := io.CopyN(io.Discard, body, offset); err != nil {
				return nil, errors.Join(err, blob.Close())
			}
		}
		return struct {
			io.Reader
			io.Closer
		}{body, blob}, nil
	}
	return &Location{Store: &Store{Name: "provider " + strconv.FormatInt(providerCount.Add(1), 10), Host: host, Open: open}}
}

// isTemporary reports whether a provider's error is temporary. A provider can fail in any way, so only known
// network and server faults count.
func isTemporary(err error) bool {
	isCutShort := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
	return isCutShort || errors.As(err, new(*net.OpError)) || ranges.IsTemporaryStatus(ranges.StatusOf(err))
}

func refuseUnlessTemporary(err error) error {
	if err == nil || isTemporary(err) {
		return err
	}
	return ranges.Refusal(err)
}

type refusingReader struct{ io.Reader }

func (r refusingReader) Read(dest []byte) (int, error) {
	n, err := r.Reader.Read(dest)
	return n, refuseUnlessTemporary(err)
}
