package fetch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// largeChunk is the chunk size from which all readers that waited for a chunk share one decoded copy.
const largeChunk = 2 << 20

// demand requests a chunk and returns its flight. If tryCache is set and the cache has the chunk, it returns nil.
type demand func(tryCache bool) *flight

// read copies chunk i, from offset on, into dest. It verifies the chunk every time it decodes it, because the
// cache stores chunks unverified.
func (r *Reader) read(ctx context.Context, i int, dest []byte, offset int, ask demand) (int, error) {
	chunk := r.layout.Chunk(i)
	if offset < 0 || offset > chunk.Size {
		return 0, fmt.Errorf("offset %d is outside a chunk of %d bytes", offset, chunk.Size)
	}
	f := ask(true)
	if n, ok := r.readDecoded(i, dest, offset); ok {
		return n, nil
	}
	// Request a chunk once more if it fails verification, in case it was damaged in transit.
	var err error
	for range 2 {
		if f == nil {
			f = ask(false)
		}
		f.makeUrgent()
		var encoded []byte
		if encoded, err = f.wait(ctx); err != nil {
			return 0, err
		}
		if chunk.Size >= largeChunk {
			if n, ok := r.readDecoded(i, dest, offset); ok {
				return n, nil
			}
		}
		d := &decoded{reader: r, chunk: i}
		err = d.decode(encoded)
		if err == nil {
			n := copy(dest, d.data[offset:])
			d.served.Store(int64(n))
			if n < chunk.Size {
				r.cache.recent.adopt(d)
			} else {
				d.free()
			}
			return n, nil
		}
		r.cache.forget(chunk.SHA256)
		f = nil
	}
	return 0, err
}

// readDecoded copies chunk i into dest from memory or from the chunk cache, and reports whether either had the chunk.
func (r *Reader) readDecoded(i int, dest []byte, offset int) (int, bool) {
	if offset == 0 && len(dest) >= r.layout.Chunk(i).Size {
		d := &decoded{reader: r, chunk: i}
		defer d.free()
		d.decodeCached()
		return copy(dest, d.data), d.data != nil
	}
	d := r.cache.recent.acquire(r, i)
	defer r.cache.recent.release(d)
	if d.data == nil {
		return 0, false
	}
	n := copy(dest, d.data[offset:])
	if d.served.Add(int64(n)) >= int64(len(d.data)) { // the kernel now has the whole chunk
		r.cache.recent.drop(func(other *decoded) bool { return other == d })
	}
	return n, true
}

// scratchClass pools the buffers for chunks up to one size, so that a small chunk does not hold a large buffer.
type scratchClass struct {
	chunkSize int
	free      chan []byte
}

// scratchSlack is extra room for the padding and headers that may follow a chunk in its frame.
const scratchSlack = 65 << 10

func newScratchClasses() []*scratchClass {
	return []*scratchClass{{32 << 10, make(chan []byte, 8)}, {256 << 10, make(chan []byte, 4)}, {512 << 10, make(chan []byte, 4)}}
}

// decoded is a verified chunk in memory.
type decoded struct {
	reader *Reader
	chunk  int

	data    []byte
	scratch []byte
	once    sync.Once
	served  atomic.Int64
	users   int // guarded by recentChunks.mu; being in recentChunks.list counts as one user
}

func (d *decoded) size() int { return d.reader.layout.Chunk(d.chunk).Size }

// class returns the smallest class that fits the chunk, or nil if none does. Only other tools write such large chunks.
func (d *decoded) class() *scratchClass {
	size := d.size()
	for _, class := range d.reader.cache.recent.scratch {
		if size <= class.chunkSize {
			return class
		}
	}
	return nil
}

func (d *decoded) decode(encoded []byte) (err error) {
	if class := d.class(); class != nil {
		select {
		case d.scratch = <-class.free:
		default:
			d.scratch = make([]byte, class.chunkSize+scratchSlack)
		}
	}
	d.data, err = d.reader.layout.Decode(d.chunk, encoded, d.scratch)
	return err
}

// decodeCached leaves d empty unless the chunk cache has a valid copy.
func (d *decoded) decodeCached() {
	cache, sum := d.reader.cache, d.reader.layout.Chunk(d.chunk).SHA256
	if encoded := cache.get(sum); encoded != nil {
		defer cache.buffers.Put(encoded)
		if d.decode(*encoded) != nil {
			cache.forget(sum)
		}
	}
}

// weight is how much the chunk counts towards the memory limit of recentChunks. Other tools' chunks of 4 MiB
// and more count for less than their size. Otherwise such a chunk would evict all the others, and any other
// chunk would evict it.
func (d *decoded) weight() int {
	if class := d.class(); class != nil {
		return class.chunkSize + scratchSlack
	}
	return min(d.size(), 1<<20+d.size()/8, 3<<20)
}

func (d *decoded) free() {
	if d.scratch != nil {
		select {
		case d.class().free <- d.scratch:
		default:
		}
	}
}
