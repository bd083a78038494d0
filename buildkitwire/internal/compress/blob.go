package compress

import (
	"context"
	"io"
	"math"
	"os"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Blob is a layer's blob, which can be read while it is still being compressed. It allows any number of readers, and
// they never block the writer.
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

// end marks the blob as complete or failed. Only the first call has an effect.
func (b *Blob) end(desc ocispec.Descriptor, err error) {
	b.change(func() { b.hasEnded, b.desc, b.err = true, desc, err })
}

// Await waits until the blob is larger than size or is complete, and returns the blob's current size.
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

// Descriptor returns the blob's descriptor. ok is false until the blob is complete.
func (b *Blob) Descriptor() (_ ocispec.Descriptor, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.desc, b.hasEnded && b.err == nil
}

// AwaitWhole waits until the blob is complete, and returns it. The reader stays valid while the blob's build runs.
func (b *Blob) AwaitWhole(ctx context.Context) (ocispec.Descriptor, *io.SectionReader, error) {
	size, err := b.Await(ctx, math.MaxInt64)
	if err != nil {
		return ocispec.Descriptor{}, nil, err
	}
	desc, _ := b.Descriptor()
	return desc, io.NewSectionReader(b.file, 0, size), nil
}

// Reader returns a reader that waits for bytes that have not been written yet. The reader returns io.EOF only if the
// blob was completed.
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
