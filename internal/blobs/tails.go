package blobs

import (
	"bytes"
	"context"
	"io"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
)

const maxTailBytes = 16 << 20

// tails keeps the ends of blobs, which hold their indexes, so that a later download of the whole blob can reuse
// them. An index is never opened from here, because fetching the index also shows that the blob is still at its
// source.
type tails struct {
	mu    sync.Mutex
	held  *simplelru.LRU[digest.Digest, []byte]
	total int
}

func newTails() *tails {
	t := &tails{}
	t.held, _ = simplelru.NewLRU(maxRemembered, func(_ digest.Digest, tail []byte) { t.total -= len(tail) }) // the size is positive
	return t
}

// keep wraps a source so that the end of the blob is kept when it is read.
func (t *tails) keep(desc ocispec.Descriptor, source fetch.Source) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		body, err := source.ReadRange(ctx, offset, length)
		if err != nil {
			return nil, err
		}
		return t.keeping(body, desc, offset, length), nil
	}
}

// keepFromWhole wraps a source so that the last tailSize bytes are kept when the whole blob is read.
func (t *tails) keepFromWhole(desc ocispec.Descriptor, tailSize int64, source fetch.Source) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		body, err := source.ReadRange(ctx, offset, length)
		if err != nil || length != desc.Size || tailSize > length {
			return body, err
		}
		tail := t.keeping(body, desc, length-tailSize, tailSize)
		return readCloser{io.MultiReader(io.LimitReader(body, length-tailSize), tail), tail.Close}, nil
	}
}

// keeping wraps body so that its bytes are kept, if the range is the end of the blob or comes just before the kept end.
func (t *tails) keeping(body io.ReadCloser, desc ocispec.Descriptor, offset, length int64) io.ReadCloser {
	var after []byte
	if end := offset + length; end != desc.Size {
		if after = t.get(desc.Digest); end != desc.Size-int64(len(after)) {
			return body
		}
	}
	if length <= 1 || length+int64(len(after)) > maxTailBytes { // a read of one byte is only a probe
		return body
	}
	copied := bytes.NewBuffer(make([]byte, 0, length))
	return readCloser{io.TeeReader(body, copied), func() error {
		if int64(copied.Len()) == length {
			t.put(desc.Digest, append(slices.Clip(copied.Bytes()), after...))
		}
		return body.Close()
	}}
}

func (t *tails) get(blob digest.Digest) []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	tail, _ := t.held.Get(blob)
	return tail
}

func (t *tails) put(blob digest.Digest, tail []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held.Remove(blob)
	t.held.Add(blob, tail)
	for t.total += len(tail); t.total > maxTailBytes; {
		t.held.RemoveOldest()
	}
}

func (t *tails) remove(blob digest.Digest) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held.Remove(blob)
}

func (t *tails) pieceOf(desc ocispec.Descriptor) (piece, bool) {
	tail := t.get(desc.Digest)
	part := layer.Part{Offset: desc.Size - int64(len(tail)), Length: int64(len(tail))}
	return piece{Part: part, held: func(_ context.Context, offset, length int64) (io.ReadCloser, error) {
		return io.NopCloser(io.NewSectionReader(bytes.NewReader(tail), offset-part.Offset, length)), nil
	}}, len(tail) > 0 && part.Offset >= 0
}
