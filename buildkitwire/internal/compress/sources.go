package compress

// This file has the sources of a layer's tar: a step's directory, a streamed layer's tar, or another blob.

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/overlay"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// changesOf produces the same tar as BuildKit's own differ. The record must be finalized.
func (c *Converter) changesOf(record cache.ImmutableRef, group session.Group) tarSource {
	record = record.Clone()
	return tarSource{mayBeStored: true, release: func() { _ = record.Release(context.Background()) }, write: func(ctx context.Context, dest io.Writer) error {
		var lower []mount.Mount
		if id, _ := compat.ParentOf(record); id != "" {
			parent, err := c.Records.Get(ctx, id, nil, cache.NoUpdateLastUsed)
			if err != nil {
				return err
			}
			defer compat.Release(ctx, parent)
			mounts, release, err := compat.MountsOf(ctx, parent, group)
			if err != nil {
				return err
			}
			defer release()
			lower = mounts
		}
		upper, release, err := compat.MountsOf(ctx, record, group)
		if err != nil {
			return err
		}
		defer release()
		dir, err := overlay.GetUpperdir(lower, upper)
		if err != nil {
			return err
		}
		return overlay.WriteUpperdir(ctx, dest, dir, lower)
	}}
}

// tarOf reads a streamed layer's tar from disk, which avoids decompressing the blob again.
func tarOf(l layer.Layer) tarSource {
	return tarSource{diffID: l.DiffID, release: func() {}, write: func(_ context.Context, dest io.Writer) error {
		file, err := os.Open(l.Tar)
		if err != nil {
			return err
		}
		_, err = io.Copy(dest, struct{ io.Reader }{file})
		return errors.Join(err, file.Close())
	}}
}

// decompressed produces a tar by decompressing a blob, which must be in the content store.
func (c *Converter) decompressed(desc ocispec.Descriptor) tarSource {
	return tarSource{release: func() {}, write: func(ctx context.Context, dest io.Writer) error {
		blob, err := c.Store.ReaderAt(ctx, desc)
		if err != nil {
			return err
		}
		defer blob.Close()
		archive := index.Decompress(bufio.NewReader(content.NewReader(blob)))
		defer archive.Close()
		_, err = io.Copy(dest, archive)
		return err
	}}
}

// storedFrames returns the lookup for frames to reuse from the chunk cache. It returns nil for a conversion, so that
// the converted blob is reproducible if it is lost.
func (c *Converter) storedFrames(ctx context.Context, source tarSource) index.StoredFrames {
	if c.Layers == nil || !source.mayBeStored {
		return nil
	}
	return func(sums [][sha256.Size]byte) [][]byte { return c.Layers.StoredFrames(ctx, sums) }
}
