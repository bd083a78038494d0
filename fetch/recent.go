package fetch

import (
	"slices"
	"sync"
)

// recentChunks keeps recently read chunks decoded in memory, because the kernel reads a large chunk in several
// parts, and several small files may share one chunk.
type recentChunks struct {
	scratch []*scratchClass

	mu   sync.Mutex
	list []*decoded // oldest first
}

// acquire returns the decoded chunk, which stays valid until the caller calls release. Its data is nil if the
// chunk cache lacks the chunk.
func (c *recentChunks) acquire(r *Reader, i int) *decoded {
	c.mu.Lock()
	at := slices.IndexFunc(c.list, func(d *decoded) bool { return d.reader == r && d.chunk == i })
	if at < 0 {
		at = c.add(&decoded{reader: r, chunk: i})
	}
	d := c.list[at]
	d.users++
	c.mu.Unlock()
	d.once.Do(d.decodeCached)
	if d.data == nil {
		c.drop(func(other *decoded) bool { return other == d })
	}
	return d
}

// adopt takes ownership of a chunk that the caller has decoded.
func (c *recentChunks) adopt(d *decoded) {
	d.once.Do(func() {})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.add(d)
}

func (c *recentChunks) add(d *decoded) (at int) {
	const maxChunks, maxWeight = 64, 9 << 20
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
	d.users--
	if d.users == 0 {
		d.free()
	}
}

// DecodeAhead decodes chunk i in the background if the cache has it, so that the chunk is ready for the next read.
func (r *Reader) DecodeAhead(i int) {
	if r.IsCached(i) {
		go func() { r.cache.recent.release(r.cache.recent.acquire(r, i)) }()
	}
}
