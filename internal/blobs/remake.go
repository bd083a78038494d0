package blobs

// A zstd:chunked blob that is gone from its source can be recreated from any other blob of the same tar, such
// as the base image's own blob. The same tar, layout and level always give the same blob.
//
// This saves no time. It keeps a build from failing when a registry deletes a blob that a running step still needs.

import (
	"bufio"
	"context"
	"io"

	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// distinctLevels has one zstd level for each of the encoder's settings, the fastest first. Each is tried,
// because a blob does not record its level.
var distinctLevels = []int{1, index.DefaultLevel, 7, 11}

type remakes struct {
	running flightcontrol.Group[struct{}]
	// failed holds the pairs of a blob and a copy from which it could not be recreated.
	failed syncmap.Map[[2]digest.Digest, struct{}]
}

// orRemade reads from a blob's locations. If none serves the blob any more, it tries to recreate the blob on this
// machine and continue from there.
func (r *Reader) orRemade(from remote) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		body, err := from.ReadRange(ctx, offset, length)
		if from.hasFailedEverywhere(ctx, err) {
			if file, ok := r.remake(ctx, from.desc.Digest); ok {
				return io.NopCloser(io.NewSectionReader(file, offset, length)), nil
			}
		}
		if err != nil {
			return nil, err
		}
		return &remadeBody{body, from, ctx, offset, offset + length}, nil
	}
}

type remadeBody struct {
	io.ReadCloser
	from        remote
	ctx         context.Context
	offset, end int64
}

func (b *remadeBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	b.offset += int64(n)
	if !b.from.hasFailedEverywhere(b.ctx, err) {
		return n, err
	}
	_ = b.Close() // recreating the blob may need this request's slot
	file, ok := b.from.reader.remake(b.ctx, b.from.desc.Digest)
	if !ok {
		return n, err
	}
	b.ReadCloser = io.NopCloser(io.NewSectionReader(file, b.offset, b.end-b.offset))
	return b.Read(dest) // a failed read returns no bytes
}

// remake tries to recreate a blob among the Reader's files.
func (r *Reader) remake(ctx context.Context, blob digest.Digest) (io.ReaderAt, bool) {
	_, _ = r.remakes.running.Do(ctx, blob.String(), func(ctx context.Context) (none struct{}, _ error) {
		e := r.entry(blob)
		// Recreate only a blob that a build already depends on. For any other missing blob, the cache hit
		// simply becomes a miss.
		if !e.IsLazy() || !chunked.IsZstd(e.Descriptor()) {
			return none, nil
		}
		for _, other := range r.options.CopiesOf(e.DiffID) {
			pair := [2]digest.Digest{blob, other.Digest}
			if _, hasFailed := r.remakes.failed.Load(pair); hasFailed || r.files.Contains(blob) || other.Digest == blob {
				continue
			}
			over := r.options.Waits.show(ctx, blob, "lazylayer: making layer "+blob.String()+" again from "+other.Digest.String())
			err := r.remakeFrom(ctx, e.Descriptor(), other)
			over()
			if err == nil {
				logrus.Warnf("layer %s has gone from its source, and was made again from %s", blob, other.Digest)
			} else if ctx.Err() == nil {
				logrus.Warnf("layer %s cannot be made again from %s: %v", blob, other.Digest, err)
			}
			if layer.FaultOf(err) == layer.Corrupt {
				r.remakes.failed.Store(pair, none)
			}
		}
		return none, nil
	})
	return r.files.Get(blob)
}

func (r *Reader) remakeFrom(ctx context.Context, wanted ocispec.Descriptor, other Copy) error {
	spool, err := scratch.File(r.files.dir)
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := copyRange(ctx, spool, other.Source(), 0, other.Size); err != nil {
		return err
	}
	for _, level := range distinctLevels {
		for _, write := range []func(io.Writer, io.Reader, int) (index.Ref, error){index.WriteShared, index.Write} {
			err = r.files.fill(wanted, func(file io.Writer) error {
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
	w.wanted.Size -= int64(len(p))
	if w.wanted.Size < 0 {
		return 0, mismatch(w.wanted.Digest)
	} else if w.ctx.Err() != nil {
		return 0, context.Cause(w.ctx)
	}
	return w.dest.Write(p)
}
