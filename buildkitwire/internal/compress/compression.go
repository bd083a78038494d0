// Package compress gives BuildKit the compression zstd:chunked, for caches and images alike.
//
// Deciding whether to convert a layer must never read it: that would download every lazy layer.
package compress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"strconv"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// Name is the value of the compression attribute that selects this type.
const Name = "zstd:chunked"

// ParseAttributes parses the attributes of an exporter that asks for zstd:chunked. Pass the result to
// [Converter.ForCache] or [Converter.ForImage].
func ParseAttributes(attrs map[string]string) (compression.Config, error) {
	if force, err := strconv.ParseBool(attrs["force-compression"]); err == nil && !force {
		return compression.Config{}, fmt.Errorf("compression=%s cannot be combined with force-compression=false: "+
			"a layer that keeps its compression has no index", Name)
	}
	attrs = maps.Clone(attrs)
	attrs["compression"] = compression.Zstd.String()
	config, err := compression.ParseAttributes(attrs)
	config.Force = true
	return config, err
}

// compressionType behaves like BuildKit's zstd type, except that it writes zstd:chunked.
type compressionType struct {
	compression.Type
	target *target
}

func (compressionType) String() string { return Name }

// NeedsConversion must not read the blob: that would download every lazy layer.
func (compressionType) NeedsConversion(_ context.Context, _ content.Store, desc ocispec.Descriptor) (bool, error) {
	return needsIndex(desc), nil
}

func needsIndex(desc ocispec.Descriptor) bool {
	return images.IsLayerType(desc.MediaType) && !chunked.Is(desc)
}

func (t compressionType) Compress(context.Context, compression.Config) (compression.Compressor, compression.Finalizer) {
	return t.target.format.compressor()
}

// format is how a new blob is written.
type format struct {
	level        int
	sharesFrames bool
}

func formatOf(config compression.Config, sharesFrames bool) format {
	if config.Level == nil {
		return format{index.DefaultLevel, sharesFrames}
	}
	return format{*config.Level, sharesFrames}
}

func (f format) write(blob io.Writer, tar io.Reader) (index.Ref, error) {
	if f.sharesFrames {
		return index.WriteShared(blob, tar, f.level)
	}
	return index.Write(blob, tar, f.level)
}

func (f format) compressor() (compression.Compressor, compression.Finalizer) {
	var last *blobWriter
	compressor := func(dest io.Writer, _ string) (io.WriteCloser, error) {
		last = newBlobWriter(dest, f)
		return last, nil
	}
	finalizer := func(context.Context, content.Store) (map[string]string, error) {
		if last == nil {
			return nil, errors.New("no layer was compressed")
		}
		// Some of BuildKit's differs drop the error of Close.
		if err := last.Close(); err != nil {
			return nil, err
		}
		return chunked.Annotations(last.ref), nil
	}
	return compressor, finalizer
}

// blobWriter turns index.Write into the io.WriteCloser that BuildKit wants.
type blobWriter struct {
	*io.PipeWriter
	done chan struct{}
	ref  index.Ref
	err  error
}

func newBlobWriter(dest io.Writer, f format) *blobWriter {
	tar, input := io.Pipe()
	w := &blobWriter{PipeWriter: input, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		w.ref, w.err = f.write(dest, tar)
		tar.CloseWithError(w.err)
	}()
	return w
}

// Close may be called more than once.
func (w *blobWriter) Close() error {
	_ = w.PipeWriter.Close()
	<-w.done
	return w.err
}

// ByPosition is the compression type that an image output reports to its inline cache. An inline cache identifies
// layers by their position in the image, so it can use the blobs that BuildKit already holds, and needs no
// conversion.
type ByPosition struct{ compression.Type }

// NeedsConversion implements compression.Type.
func (ByPosition) NeedsConversion(context.Context, content.Store, ocispec.Descriptor) (bool, error) {
	return false, nil
}

// IsByPosition reports whether config belongs to an inline cache.
func IsByPosition(config compression.Config) bool {
	_, is := config.Type.(ByPosition)
	return is
}

// GzipWithCopies is the compression type of a cache that lists the blobs of stock's gzip export, and also stores each
// layer as zstd:chunked.
type GzipWithCopies struct {
	compression.Type
	// Chunked is the compression of the copies. Offer must be called with the chains that have them.
	Chunked compression.Config
	Offer   func(*solver.Remote)
}

// IsChunked reports whether config asks for zstd:chunked.
func IsChunked(config compression.Config) bool {
	return config.Type != nil && config.Type.String() == Name
}
