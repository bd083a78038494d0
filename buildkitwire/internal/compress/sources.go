package compress

// This file has the sources of a layer's tar: a step's directory, a streamed layer's tar, or another blob.

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/overlay"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/layertar"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// tarSource writes a layer's tar.
type tarSource struct {
	// name is the ID of a record, or the digest of a blob.
	name  string
	write func(context.Context, io.Writer) error
	// release is always called, once write will not be called any more.
	release func()
	// diffID is what the tar must hash to, if that is known.
	diffID   digest.Digest
	isOfStep bool
}

// changesOf produces the same tar as BuildKit's own differ. The record must be finalized.
func (p *pipeline) changesOf(record cache.ImmutableRef, includesRepeats bool) tarSource {
	record = record.Clone()
	write := func(ctx context.Context, dest io.Writer) error {
		if includesRepeats {
			return p.writeChanges(ctx, record, dest)
		}
		return p.writeUnlessRepeat(ctx, record, dest)
	}
	release := func() { compat.Release(p.build.Context(), record) }
	return tarSource{name: record.ID(), write: write, release: release, isOfStep: true}
}

func (p *pipeline) writeChanges(ctx context.Context, record cache.ImmutableRef, dest io.Writer) error {
	group := session.NewGroup(p.build.Session())
	var lower []mount.Mount
	if id, _ := compat.ParentOf(record); id != "" {
		parent, err := p.Records.Get(ctx, id, nil, cache.NoUpdateLastUsed)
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
	return layertar.Write(ctx, dest, dir, lower)
}

// tarOf reads a streamed layer's tar from disk, which avoids decompressing the blob again.
func tarOf(l layer.Layer) tarSource {
	write := func(_ context.Context, dest io.Writer) error {
		file, err := os.Open(l.Tar)
		if err != nil {
			return err
		}
		_, err = io.Copy(dest, struct{ io.Reader }{file})
		return errors.Join(err, file.Close())
	}
	return tarSource{name: l.Blob.String(), diffID: l.DiffID, write: write, release: func() {}}
}

// decompressed produces a tar by decompressing a blob, which must be in the content store.
func (c *Converter) decompressed(desc ocispec.Descriptor) tarSource {
	return tarSource{name: desc.Digest.String(), release: func() {}, write: func(ctx context.Context, dest io.Writer) error {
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
