package fetch

import (
	"context"
	"io"
)

// Source reads ranges of one blob. It is safe for concurrent use.
type Source interface {
	// ReadRange streams length bytes from offset. The stream ends early if ctx is cancelled.
	ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error)
}

// File returns a Source that reads a blob from an io.ReaderAt, such as an *os.File.
func File(blob io.ReaderAt) Source { return fileSource{blob} }

type fileSource struct{ blob io.ReaderAt }

func (f fileSource) ReadRange(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(f.blob, offset, length)), nil
}

// ReaderAt adapts source to io.ReaderAt. Each ReadAt call makes one range request.
func ReaderAt(ctx context.Context, source Source) io.ReaderAt {
	return readerAtFunc(func(dest []byte, offset int64) (int, error) {
		body, err := source.ReadRange(ctx, offset, int64(len(dest)))
		if err != nil {
			return 0, err
		}
		defer body.Close()
		return io.ReadFull(body, dest)
	})
}

type readerAtFunc func(dest []byte, offset int64) (int, error)

func (f readerAtFunc) ReadAt(dest []byte, offset int64) (int, error) { return f(dest, offset) }

// Probe checks with one request that source has a blob of the given size.
func Probe(ctx context.Context, source Source, size int64) error {
	_, err := ReaderAt(ctx, source).ReadAt(make([]byte, 1), size-1)
	return err
}
