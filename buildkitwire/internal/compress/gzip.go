package compress

// This file has the gzip of images. It cuts a tar into blocks of a fixed size, so its bytes are the same on any number of
// cores.

import (
	"context"
	"errors"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/klauspost/pgzip"
	"github.com/moby/buildkit/util/compression"
)

const (
	gzipBlockSize    = 512 << 10
	defaultGzipLevel = pgzip.DefaultCompression
	// gzipComment is in each blob's header. It is stored data: a reproducible image must never get such a blob.
	gzipComment = "lazylayer"
)

// IsParallelGzip reports whether a gzip blob is ours, and so differs from the blob that stock would write.
func IsParallelGzip(blob io.ReaderAt, size int64) (bool, error) {
	const flagsAt, hasOnlyComment, commentAt = 3, 0x10, 10
	header := make([]byte, commentAt+len(gzipComment))
	if size < int64(len(header)) {
		return false, nil
	}
	_, err := blob.ReadAt(header, 0)
	return header[flagsAt] == hasOnlyComment && string(header[commentAt:]) == gzipComment, err
}

// ParallelGzip is BuildKit's gzip type with our encoder.
var ParallelGzip compression.Type = parallelGzip{compression.Gzip}

type parallelGzip struct{ compression.Type }

func (parallelGzip) Compress(_ context.Context, config compression.Config) (compression.Compressor, compression.Finalizer) {
	return formatOf(gzipBlocks, config).compressor()
}

type gzipEncoder struct {
	blocks *pgzip.Writer
	blob   *failureKeeper
}

func newGzipEncoder(blob io.Writer, level int) (encoder, error) {
	kept := &failureKeeper{dest: blob}
	blocks, err := pgzip.NewWriterLevel(kept, level)
	if err != nil {
		return nil, err
	}
	blocks.ModTime, blocks.Comment = time.Unix(0, 0), gzipComment
	return gzipEncoder{blocks, kept}, blocks.SetConcurrency(gzipBlockSize, runtime.GOMAXPROCS(0))
}

func (e gzipEncoder) Write(p []byte) (int, error) {
	n, err := e.blocks.Write(p)
	return n, errors.Join(err, e.blob.err())
}

func (e gzipEncoder) Close() error {
	err := e.blocks.Close()
	return errors.Join(err, e.blob.err())
}

func (gzipEncoder) annotations() map[string]string { return map[string]string{} }

// failureKeeper hides a failure from pgzip, whose goroutine would then never end.
type failureKeeper struct {
	dest    io.Writer
	failure atomic.Pointer[error]
}

func (k *failureKeeper) Write(p []byte) (int, error) {
	if k.err() == nil {
		if _, err := k.dest.Write(p); err != nil {
			k.failure.Store(&err)
		}
	}
	return len(p), nil
}

func (k *failureKeeper) err() error {
	if failure := k.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
