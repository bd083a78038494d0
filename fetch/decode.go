package fetch

import (
	"context"
	"fmt"
	"slices"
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
	if d.data, err = layout.Decode(i, encoded, *d.scratch); err == nil {
		*d.scratch = d.data
	}
	return err
}

// weight understates the rare chunk that would push all others out, and be pushed out by any.
func (d *decoded) weight() int { return min(d.reader.layout.Chunk(d.chunk).Size, 8<<20) }

func (d *decoded) free() {
	if d.scratch != nil {
		buffers.Put(d.scratch)
	}
}

// recentChunks keeps a few large chunks decoded, since the kernel reads each in parts.
type recentChunks struct {
	mu   sync.Mutex
	list []*decoded // oldest first
}

var recent recentChunks

// acquire returns the chunk, which is empty if the cache lacks it, until release.
func (c *recentChunks) acquire(r *Reader, i int) *decoded {
	c.mu.Lock()
	at := slices.IndexFunc(c.list, func(d *decoded) bool { return d.reader == r && d.chunk == i })
	if at < 0 {
		at = c.add(&decoded{reader: r, chunk: i})
	}
	d := c.list[at]
	d.users++
	c.mu.Unlock()
	if d.once.Do(func() { r.decodeCached(i, d) }); d.data == nil {
		c.drop(func(other *decoded) bool { return other == d })
	}
	return d
}

// offer takes over a chunk that was decoded elsewhere.
func (c *recentChunks) offer(r *Reader, i int, d *decoded, worthKeeping bool) {
	if !worthKeeping {
		d.free()
		return
	}
	d.reader, d.chunk = r, i
	d.once.Do(func() {})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.add(d)
}

func (c *recentChunks) add(d *decoded) (at int) {
	const maxChunks, maxWeight = 24, 24 << 20 // eStargz has chunks of 4 MiB
	weight := d.weight()
	for _, other := range c.list {
		weight += other.weight()
	}
	for len(c.list) == maxChunks || weight > maxWeight {
		weight -= c.list[0].weight()
		c.list[0].leave()
		c.list = slices.Delete(c.list, 0, 1)
	}
	d.users, c.list = 1, append(c.list, d)
	return len(c.list) - 1
}

func (c *recentChunks) drop(matches func(*decoded) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.list = slices.DeleteFunc(c.list, func(d *decoded) bool {
		if matches(d) {
			d.leave()
			return true
		}
		return false
	})
}

func (c *recentChunks) release(d *decoded) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d.leave()
}

func (d *decoded) leave() {
	if d.users--; d.users == 0 {
		d.free()
	}
}

// DecodeAhead has another core get chunk i ready, if the cache has it.
func (r *Reader) DecodeAhead(i int) {
	if r.IsCached(i) {
		go func() { recent.release(recent.acquire(r, i)) }()
	}
}
