package compress

import (
	"cmp"
	"io"
	"sync"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
)

const relayBlockSize = 256 << 10

var relayBlocks = sync.Pool{New: func() any { return new([relayBlockSize]byte) }}

// relay runs write in a goroutine, and copies its output to dest in large blocks, so that the two work in parallel.
func relay(dest io.Writer, write func(io.Writer) error) error {
	w := &relayWriter{full: make(chan []byte, 4), failed: make(chan struct{})}
	var writeErr, destErr error
	go func() {
		defer close(w.full)
		if writeErr = builds.CatchPanic(func() error { return write(w) }); writeErr == nil {
			writeErr = w.flush()
		}
	}()
	for block := range w.full {
		if destErr == nil {
			if _, destErr = dest.Write(block); destErr != nil {
				close(w.failed)
			}
		}
		relayBlocks.Put((*[relayBlockSize]byte)(block[:relayBlockSize]))
	}
	return cmp.Or(destErr, writeErr)
}

type relayWriter struct {
	full   chan []byte
	failed chan struct{}
	block  []byte
}

func (w *relayWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if w.block == nil {
			w.block = relayBlocks.Get().(*[relayBlockSize]byte)[:0]
		}
		n := min(len(rest), relayBlockSize-len(w.block))
		w.block, rest = append(w.block, rest[:n]...), rest[n:]
		if len(w.block) == relayBlockSize {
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
	case w.full <- w.block:
		w.block = nil
		return nil
	case <-w.failed:
		return io.ErrClosedPipe
	}
}
