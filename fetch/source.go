package fetch

import (
	"context"
	"io"
)

// Source reads ranges of one blob. It is safe for concurrent use.
type Source interface {
	// ReadRange streams length bytes from offset, for as long as ctx lives.
	ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error)
}

// File returns a Source for a blob that is at hand, such as an *os.File.
func File(blob io.ReaderAt) Source { return fileSource{blob} }

type fileSource struct{ blob io.ReaderAt }

func (f fileSource) ReadRange(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(f.blob, offset, length)), nil
}

// ReaderAt returns a view of source in which each ReadAt is one range.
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

// Probe makes sure that a source has a blob of the given size, with one request.
func Probe(ctx context.Context, source Source, size int64) error {
	_, err := ReaderAt(ctx, source).ReadAt(make([]byte, 1), size-1)
	return err
}
