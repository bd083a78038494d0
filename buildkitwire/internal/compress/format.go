package compress

import (
	"context"
	"errors"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/util/compression"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// layout is how a blob is organised.
type layout int

const (
	// framePerChunk is zstd:chunked for images, and sharedFrames is zstd:chunked for caches.
	framePerChunk layout = iota
	sharedFrames
	gzipBlocks
)

// format is how a new blob is written.
type format struct {
	layout layout
	level  int
}

func formatOf(l layout, config compression.Config) format {
	switch {
	case config.Level != nil:
		return format{l, *config.Level}
	case l == gzipBlocks:
		return format{l, defaultGzipLevel}
	}
	return format{l, index.DefaultLevel}
}

func (f format) mediaType() string {
	if f.layout == gzipBlocks {
		return ocispec.MediaTypeImageLayerGzip
	}
	return ocispec.MediaTypeImageLayerZstd
}

// encoder compresses a tar. Close may be called more than once.
type encoder interface {
	io.WriteCloser
	// annotations describes the blob, once Close has succeeded.
	annotations() map[string]string
}

func (f format) newEncoder(blob io.Writer) (encoder, error) {
	switch f.layout {
	case gzipBlocks:
		return newGzipEncoder(blob, f.level)
	case sharedFrames:
		return newChunkedEncoder(blob, index.WriteShared, f.level), nil
	}
	return newChunkedEncoder(blob, index.Write, f.level), nil
}

// compressor returns the format as BuildKit takes it.
func (f format) compressor() (compression.Compressor, compression.Finalizer) {
	var last encoder
	compressor := func(dest io.Writer, _ string) (_ io.WriteCloser, err error) {
		last, err = f.newEncoder(dest)
		return last, err
	}
	finalizer := func(context.Context, content.Store) (map[string]string, error) {
		if last == nil {
			return nil, errors.New("no layer was compressed")
		}
		// Some of BuildKit's differs drop the error of Close.
		if err := last.Close(); err != nil {
			return nil, err
		}
		return last.annotations(), nil
	}
	return compressor, finalizer
}

// chunkedEncoder turns one of index's writers, which read their tar, into an encoder.
type chunkedEncoder struct {
	*io.PipeWriter
	done chan struct{}
	ref  index.Ref
	err  error
}

func newChunkedEncoder(blob io.Writer, write func(io.Writer, io.Reader, int) (index.Ref, error), level int) *chunkedEncoder {
	tar, input := io.Pipe()
	e := &chunkedEncoder{PipeWriter: input, done: make(chan struct{})}
	go func() {
		defer close(e.done)
		e.ref, e.err = write(blob, tar, level)
		tar.CloseWithError(e.err)
	}()
	return e
}

func (e *chunkedEncoder) Close() error {
	_ = e.PipeWriter.Close()
	<-e.done
	return e.err
}

func (e *chunkedEncoder) annotations() map[string]string { return chunked.Annotations(e.ref) }
