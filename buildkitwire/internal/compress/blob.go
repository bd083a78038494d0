package compress

import (
	"context"
	"io"
	"math"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/util/growing"
)

// Blob is a layer's blob, which can be read while it is still being compressed.
type Blob struct {
	*growing.File
	ending sync.Once
	desc   ocispec.Descriptor
}

func newBlob() *Blob { return &Blob{File: growing.New()} }

// end marks the blob as complete or failed. Only the first call has an effect.
func (b *Blob) end(desc ocispec.Descriptor, err error) {
	b.ending.Do(func() {
		b.desc = desc
		b.End(err)
	})
}

// Descriptor returns the blob's descriptor. ok is false until the blob is complete.
func (b *Blob) Descriptor() (_ ocispec.Descriptor, ok bool) {
	if !b.IsComplete() {
		return ocispec.Descriptor{}, false
	}
	return b.desc, true
}

// AwaitWhole waits until the blob is complete, and returns it. The reader stays valid while the blob's build runs.
func (b *Blob) AwaitWhole(ctx context.Context) (ocispec.Descriptor, *io.SectionReader, error) {
	size, err := b.Await(ctx, math.MaxInt64)
	if err != nil {
		return ocispec.Descriptor{}, nil, err
	}
	return b.desc, io.NewSectionReader(b, 0, size), nil
}
