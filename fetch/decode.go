package fetch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// largeChunk is the size from which all who waited for a chunk share one decoding of it.
const largeChunk = 2 << 20

// demand returns the flight that brings a chunk, or nil if the cache has it and is to be tried.
type demand func(tryCache bool) *flight

// read verifies a chunk each time that it decodes it: the cache holds what arrived.
func (r *Reader) read(ctx context.Context, i int, dest []byte, offset int, ask demand) (int, error) {
	chunk := r.layout.Chunk(i)
	if offset < 0 || offset > chunk.Size {
		return 0, fmt.Errorf("offset %d is outside a chunk of %d bytes", offset, chunk.Size)
	}
	f := ask(true)
	if n, ok := r.readDecoded(i, dest, offset); ok {
		return n, nil
	}
	// A chunk that fails its check is asked for again, in case it was damaged on the way.
	var err error
	for range 2 {
		if f == nil {
			f = ask(false)
		}
		f.hurry()
		var encoded []byte
		if encoded, err = f.wait(ctx); err != nil {
			return 0, err
		}
		if chunk.Size >= largeChunk {
			if n, ok := r.readDecoded(i, dest, offset); ok {
				return n, nil
			}
		}
		d := &decoded{}
		if err = d.decode(r.layout, i, encoded); err == nil {
			n := copy(dest, d.data[offset:])
			d.served.Store(int64(n))
			recent.offer(r, i, d, n < chunk.Size)
			return n, nil
		}
		r.cache.forget(chunk.SHA256)
		f = nil
	}
	return 0, err
}

// readDecoded reports whether memory or the cache had the chunk.
func (r *Reader) readDecoded(i int, dest []byte, offset int) (int, bool) {
	if offset == 0 && len(dest) >= r.layout.Chunk(i).Size {
		d := &decoded{}
		defer d.free()
		r.decodeCached(i, d)
		return copy(dest, d.data), d.data != nil
	}
	d := recent.acquire(r, i)
	defer recent.release(d)
	if d.data == nil {
		return 0, false
	}
	n := copy(dest, d.data[offset:])
	if d.served.Add(int64(n)) >= int64(len(d.data)) { // the kernel has all of it now
		recent.drop(func(other *decoded) bool { return other == d })
	}
	return n, true
}

// decodeCached leaves d empty unless the cache has a sound copy.
func (r *Reader) decodeCached(i int, d *decoded) {
	sum := r.layout.Chunk(i).SHA256
	if encoded := r.cache.get(sum); encoded != nil {
		defer buffers.Put(encoded)
		if d.decode(r.layout, i, *encoded) != nil {
			r.cache.forget(sum)
		}
	}
}

// scratchClass keeps buffers for chunks up to one size, so that a small chunk does not hold on to a large buffer.
type scratchClass struct {
	chunkSize int
	free      chan []byte
}

// scratchSlack is for what a frame may hold after its chunk.
const scratchSlack = 65 << 10

var scratchClasses = []scratchClass{{32 << 10, make(chan []byte, 8)}, {256 << 10, make(chan []byte, 4)}, {512 << 10, make(chan []byte, 4)}}

// classOf returns nil for another tool's large chunk.
func classOf(chunkSize int) *scratchClass {
	for i := range scratchClasses {
		if chunkSize <= scratchClasses[i].chunkSize {
			return &scratchClasses[i]
		}
	}
	return nil
}

// decoded is a verified chunk in memory.
type decoded struct {
	data    []byte
	scratch []byte
	class   *scratchClass

	reader *Reader
	chunk  int
	once   sync.Once
	served atomic.Int64
	users  int // guarded by recentChunks.mu; its list is one
}

func (d *decoded) decode(layout Layout, i int, encoded []byte) (err error) {
	if d.class = classOf(layout.Chunk(i).Size); d.class != nil {
		select {
		case d.scratch = <-d.class.free:
		default:
			d.scratch = make([]byte, d.class.chunkSize+scratchSlack)
		}
	}
	d.data, err = layout.Decode(i, encoded, d.scratch)
	return err
}

// weight understates other tools' chunks of 4 MiB and more, which would push all others out, and be pushed out by any.
func (d *decoded) weight() int {
	size := d.reader.layout.Chunk(d.chunk).Size
	if class := classOf(size); class != nil {
		return class.chunkSize + scratchSlack
	}
	return min(size, 1<<20+size/8, 3<<20)
}

func (d *decoded) free() {
	if d.class != nil {
		select {
		case d.class.free <- d.scratch:
		default:
		}
	}
}
