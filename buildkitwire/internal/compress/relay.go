package compress

import (
	"cmp"
	"io"
	"sync"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
)

const pipeBlockSize = 256 << 10

var pipeBlocks = sync.Pool{New: func() any { return new([pipeBlockSize]byte) }}

// relay runs write in a goroutine, and returns a reader of its output. The output is buffered, because with io.Pipe
// the writer and the reader could not run in parallel. Closing the reader makes further writes fail, and waits for
// write to return.
func relay(write func(io.Writer) error) io.ReadCloser {
	r := &relayReader{full: make(chan []byte, 4), closed: make(chan struct{})}
	go func() {
		defer close(r.full)
		w := &relayWriter{reader: r}
		r.err = builds.CatchPanic(func() error { return write(w) })
		if r.err == nil {
			r.err = w.flush()
		}
	}()
	return r
}

type relayWriter struct {
	reader *relayReader
	block  []byte
}

func (w *relayWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if w.block == nil {
			w.block = pipeBlocks.Get().(*[pipeBlockSize]byte)[:0]
		}
		n := min(len(rest), pipeBlockSize-len(w.block))
		w.block, rest = append(w.block, rest[:n]...), rest[n:]
		if len(w.block) == pipeBlockSize {
			if err := w.flush(); err != nil {
				return 0, err
			}
		}
	}
	return len(p), nil
}

func (w *relayWriter) flush() error {
	if w.block == nil {
		return nil
	}
	select {
	case w.reader.full <- w.block:
		w.block = nil
		return nil
	case <-w.reader.closed:
		return io.ErrClosedPipe
	}
}

type relayReader struct {
	full   chan []byte
	closed chan struct{}
	err    error // is set before full is closed

	block []byte
	read  int
}

func (r *relayReader) Read(dest []byte) (int, error) {
	if r.read == len(r.block) {
		if r.block != nil {
			pipeBlocks.Put((*[pipeBlockSize]byte)(r.block[:pipeBlockSize]))
		}
		r.block, r.read = <-r.full, 0
		if r.block == nil {
			return 0, cmp.Or(r.err, io.EOF)
		}
	}
	n := copy(dest, r.block[r.read:])
	r.read += n
	return n, nil
}

func (r *relayReader) Close() error {
	close(r.closed)
	for range r.full {
	}
	return nil
}
