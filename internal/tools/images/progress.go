package images

import (
	"context"
	"io"
	"sync/atomic"
)

// Progress counts the bytes of layers that have to be read whole. It may be read
// at any time. A nil Progress counts nothing.
type Progress struct {
	// Total grows as layers are found.
	Done, Total atomic.Int64
}

func (p *Progress) expect(bytes int64) {
	if p != nil {
		p.Total.Add(bytes)
	}
}

// watch returns a reader that counts its bytes as progress, and fails once ctx ends.
func (p *Progress) watch(ctx context.Context, blob io.Reader) io.Reader {
	return readerFunc(func(dest []byte) (int, error) {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		n, err := blob.Read(dest)
		if p != nil {
			p.Done.Add(int64(n))
		}
		return n, err
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(dest []byte) (int, error) { return f(dest) }
