package fetch

import (
	"context"
	"fmt"
	"sync"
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
	return copy(dest, d.data[offset:]), true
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

// decoded is a verified chunk in memory.
type decoded struct {
	data    []byte
	scratch *[]byte

	reader *Reader
	chunk  int
	once   sync.Once
	users  int // guarded by recentChunks.mu; its list is one
}

func (d *decoded) decode(layout Layout, i int, encoded []byte) (err error) {
	d.scratch = getBuffer(0)
	if d.data, err = layout.Decode(i, encoded, *d.scratch); err == nil && cap(d.data) > cap(*d.scratch) {
		*d.scratch = d.data
	}
	return err
}

// weight understates other tools' chunks of 4 MiB and more, which would push all others out, and be pushed out by any.
func (d *decoded) weight() int {
	size := d.reader.layout.Chunk(d.chunk).Size
	return min(size, 1<<20+size/4, 4<<20)
}

func (d *decoded) free() {
	if d.scratch != nil {
		buffers.Put(d.scratch)
	}
}
