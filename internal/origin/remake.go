package origin

// A zstd:chunked blob that is gone from its source can be recreated from any other blob of the same tar, such
// as the base image's own blob. The same tar, layout and level always give the same blob.

import (
	"bufio"
	"context"
	"io"
	"slices"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// distinctLevels has one zstd level for each of the encoder's settings, the fastest first. Each is tried,
// because a blob does not record its level.
var distinctLevels = []int{1, index.DefaultLevel, 7, 11}

// remake tries to recreate a blob, and reports whether the blob is now among the catalog's files.
func (c *Catalog) remake(ctx context.Context, blob digest.Digest) bool {
	_, _ = c.remakes.Do(ctx, blob.String(), func(ctx context.Context) (none struct{}, _ error) {
		e, _ := c.view(blob)
		// Recreate only a blob that a build already depends on. For any other missing blob, the cache hit
		// simply becomes a miss.
		if !e.isLazy() || !chunked.IsZstd(e.description.Descriptor()) {
			return none, nil
		}
		for _, other := range c.builds.CopiesOf(e.description.DiffID) {
			if c.files.Contains(blob) || other.Digest == blob || slices.Contains(e.unlike, other.Digest) {
				continue
			}
			over := c.waits.show(ctx, blob, "lazylayer: making layer "+blob.String()+" again from "+other.Digest.String())
			err := c.remakeFrom(ctx, e.description.Descriptor(), other)
			if over(); err == nil {
				logrus.Warnf("layer %s has gone from its source, and was made again from %s", blob, other.Digest)
			} else if ctx.Err() == nil {
				logrus.Warnf("layer %s cannot be made again from %s: %v", blob, other.Digest, err)
			}
			if layer.FaultOf(err) == layer.Corrupt {
				e.unlike = append(slices.Clone(e.unlike), other.Digest)
				c.update(blob, func(stored *entry) { stored.unlike = e.unlike })
			}
		}
		return none, nil
	})
	return c.files.Contains(blob)
}

func (c *Catalog) remakeFrom(ctx context.Context, wanted ocispec.Descriptor, other Copy) error {
	spool, err := scratch.File(c.files.dir)
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := copyRange(ctx, spool, other.Source(), 0, other.Size); err != nil {
		return err
	}
	writeShared := func(blob io.Writer, tar io.Reader, level int) (index.Ref, error) {
		return index.WriteShared(blob, tar, level, nil)
	}
	for _, level := range distinctLevels {
		for _, write := range []func(io.Writer, io.Reader, int) (index.Ref, error){writeShared, index.Write} {
			err = c.files.fill(wanted, func(file io.Writer) error {
				archive := index.Decompress(bufio.NewReader(io.NewSectionReader(spool, 0, other.Size)))
				defer archive.Close()
				_, err := write(&boundedWriter{ctx, file, wanted}, archive, level)
				return err
			})
			if layer.FaultOf(err) != layer.Corrupt {
				return err
			}
		}
	}
	return err
}

// boundedWriter fails as soon as the output grows larger than the wanted blob.
type boundedWriter struct {
	ctx    context.Context
	dest   io.Writer
	wanted ocispec.Descriptor
}

func (w *boundedWriter) Write(p []byte) (int, error) {
	if w.wanted.Size -= int64(len(p)); w.wanted.Size < 0 {
		return 0, mismatch(w.wanted.Digest)
	} else if w.ctx.Err() != nil {
		return 0, context.Cause(w.ctx)
	}
	return w.dest.Write(p)
}
