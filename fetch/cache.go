package fetch

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
)

const (
	cacheFormat = "chunks-v1"
	// The cache evicts one pack at a time, oldest first.
	packsPerCache = 32
	// maxPacks limits open file descriptors, and maxRecords limits memory.
	maxPacks   = 512
	maxRecords = 4 << 20
)

// Cache is the chunk cache. It keeps encoded chunks on disk by their digest, whichever blob they came from. The
// cache is only an optimization and is not trusted: a chunk that is lost, wrong or could not be written is
// fetched again. Each chunk belongs to the blob that it was fetched from, and can be removed with that blob.
// Several processes may use one directory.
type Cache struct {
	dir      string
	maxBytes int64

	// The cache's Readers share these.
	clock       atomic.Uint32       // orders the first reads of chunks
	speculation *semaphore.Weighted // limits the requests that no read is waiting for yet, and serves the Readers in turn
	recent      recentChunks
	buffers     sync.Pool // of *[]byte

	mu     sync.Mutex
	places map[[sha256.Size]byte]place
	packs  []*pack // oldest first
}

// OpenCache opens or creates a cache under root that holds about maxBytes. If
// maxBytes is zero, it takes a tenth of the filesystem, and 10 GiB at most.
func OpenCache(root string, maxBytes int64) (*Cache, error) {
	c := &Cache{
		dir: filepath.Join(root, cacheFormat), maxBytes: maxBytes, places: map[[sha256.Size]byte]place{},
		speculation: semaphore.NewWeighted(speculativeBytes), recent: recentChunks{scratch: newScratchClasses()},
	}
	if err := c.load(); err != nil {
		return nil, fmt.Errorf("opening the chunk cache: %w", err)
	}
	return c, nil
}

func (c *Cache) load() error {
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return err
	}
	if c.maxBytes == 0 {
		var disk unix.Statfs_t
		if err := unix.Statfs(c.dir, &disk); err != nil {
			return err
		}
		c.maxBytes = min(max(int64(disk.Blocks)*disk.Bsize/10, 64<<20), 10<<30)
	}
	files, err := os.ReadDir(c.dir)
	if err != nil {
		return err
	}
	for _, file := range files {
		if filepath.Ext(file.Name()) != packSuffix {
			continue
		}
		if p, err := openPack(filepath.Join(c.dir, file.Name()), c.places); err == nil {
			c.packs = append(c.packs, p)
			c.evict()
		}
	}
	return nil
}

// MaxBytes returns the approximate size limit of the cache.
func (c *Cache) MaxBytes() int64 { return c.maxBytes }

// Close releases the cache's files. Its Readers must be closed first.
func (c *Cache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.packs {
		p.close()
	}
	c.packs = nil
	clear(c.places)
	return nil
}

func (c *Cache) find(sum [sha256.Size]byte) (place, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	at, ok := c.places[sum]
	return at, ok
}

func (c *Cache) has(chunk Chunk) bool {
	_, ok := c.find(chunk.SHA256)
	return ok
}

// buffer returns a buffer that the caller should put back into c.buffers.
func (c *Cache) buffer(size int) *[]byte {
	buffer, ok := c.buffers.Get().(*[]byte)
	if !ok {
		buffer = new([]byte)
	}
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return buffer
}

// get returns a buffer with what is stored under a digest, or nil.
func (c *Cache) get(sum [sha256.Size]byte) *[]byte {
	at, ok := c.find(sum)
	if !ok {
		return nil
	}
	encoded := c.buffer(int(at.size))
	if _, err := at.pack.data.ReadAt(*encoded, at.offset); err != nil {
		c.buffers.Put(encoded)
		c.forget(sum)
		return nil
	}
	return encoded
}

func (c *Cache) forget(sum [sha256.Size]byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.places, sum)
}

// RemoveAllBut removes the chunks that came from any blob but the named ones.
func (c *Cache) RemoveAllBut(names []string) {
	kept := map[owner]bool{}
	for _, name := range names {
		kept[ownerOf(name)] = true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(func(p *pack) bool { return !kept[p.owner] })
}

// Remove removes the chunks that came from one blob.
func (c *Cache) Remove(name string) {
	gone := ownerOf(name)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(func(p *pack) bool { return p.owner == gone })
}

// cacheWriter stores the chunks of one blob.
type cacheWriter struct {
	*Cache
	owner   owner
	writing *pack // guarded by Cache.mu
}

// put stores chunks. encoded is the concatenation of their bytes.
func (w *cacheWriter) put(chunks []Chunk, encoded []byte) {
	p, offset, record, err := w.reserve(len(encoded), len(chunks))
	if err == nil {
		err = p.write(offset, record, chunks, encoded)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if (errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT)) && len(w.packs) > 0 {
		oldest := w.packs[0] // the disk is full, and the build needs the space more than the cache does
		w.remove(func(p *pack) bool { return p == oldest })
	}
	for i := 0; err == nil && i < len(chunks) && !p.closed; i++ {
		w.places[chunks[i].SHA256] = place{p, offset, uint32(chunks[i].BlobLength)}
		offset += chunks[i].BlobLength
	}
}

// reserve claims room in the current pack, so that writes need no lock.
func (w *cacheWriter) reserve(size, chunks int) (p *pack, offset, record int64, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p = w.writing
	if p == nil || p.closed || p.diskSize() >= w.maxBytes/packsPerCache || p.records >= maxRecords/packsPerCache {
		if p, err = createPack(w.dir, w.owner); err != nil {
			return nil, 0, 0, err
		}
		w.writing, w.packs = p, append(w.packs, p)
	}
	offset, record = p.size, p.records
	p.size += int64(size)
	p.records += int64(chunks)
	w.evict()
	return p, offset, record, nil
}

// evict removes the oldest packs until the cache is within its limits.
func (c *Cache) evict() {
	var size, records int64
	packs := len(c.packs)
	for _, p := range c.packs {
		size, records = size+p.diskSize(), records+p.records
	}
	c.remove(func(p *pack) bool {
		if size <= c.maxBytes && records <= maxRecords && packs <= maxPacks {
			return false
		}
		size, records, packs = size-p.diskSize(), records-p.records, packs-1
		return true
	})
}

// remove deletes the packs for which unwanted returns true. It calls unwanted once per pack, oldest first.
func (c *Cache) remove(unwanted func(*pack) bool) {
	var kept int
	for _, p := range c.packs {
		if unwanted(p) {
			p.remove()
		} else {
			c.packs[kept], kept = p, kept+1
		}
	}
	if kept < len(c.packs) {
		c.packs = slices.Delete(c.packs, kept, len(c.packs))
		maps.DeleteFunc(c.places, func(_ [sha256.Size]byte, at place) bool { return at.pack.closed })
	}
}
