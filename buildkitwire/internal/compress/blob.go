package compress

import (
	"context"
	"io"
	"math"
	"os"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Blob is a layer's while it is being compressed. Any number may read it, and none holds it up.
type Blob struct {
	mu       sync.Mutex
	changed  chan struct{} // is closed and replaced at each change
	file     *os.File
	size     int64
	hasEnded bool
	desc     ocispec.Descriptor
	err      error
}

func newBlob() *Blob { return &Blob{changed: make(chan struct{})} }

func (b *Blob) change(apply func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasEnded {
		apply()
		close(b.changed)
		b.changed = make(chan struct{})
	}
}

// end counts only the first time.
func (b *Blob) end(desc ocispec.Descriptor, err error) {
	b.change(func() { b.hasEnded, b.desc, b.err = true, desc, err })
}

// Await returns the blob's size once that is more than size, or the blob is whole.
func (b *Blob) Await(ctx context.Context, size int64) (int64, error) {
	for {
		b.mu.Lock()
		grown, hasEnded, err, changed := b.size, b.hasEnded, b.err, b.changed
		b.mu.Unlock()
		if grown > size || hasEnded {
			return grown, err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
	}
}

// Descriptor is not ok before the blob is whole.
func (b *Blob) Descriptor() (_ ocispec.Descriptor, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.desc, b.hasEnded && b.err == nil
}

// AwaitWhole returns the blob once it is whole. It can be read for as long as its build runs.
func (b *Blob) AwaitWhole(ctx context.Context) (ocispec.Descriptor, *io.SectionReader, error) {
	size, err := b.Await(ctx, math.MaxInt64)
	if err != nil {
		return ocispec.Descriptor{}, nil, err
	}
	desc, _ := b.Descriptor()
	return desc, io.NewSectionReader(b.file, 0, size), nil
}

// Reader waits for the bytes that are yet to come. It gets to its end only if the blob is whole.
func (b *Blob) Reader(ctx context.Context) io.Reader { return &blobReader{ctx: ctx, blob: b} }

type blobReader struct {
	ctx    context.Context
	blob   *Blob
	offset int64
}

func (r *blobReader) Read(dest []byte) (int, error) {
	size, err := r.blob.Await(r.ctx, r.offset)
	if err != nil {
		return 0, err
	} else if size == r.offset {
		return 0, io.EOF
	}
	n, err := r.blob.file.ReadAt(dest[:min(int64(len(dest)), size-r.offset)], r.offset)
	r.offset += int64(n)
	return n, err
}
