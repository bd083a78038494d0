package fetch

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	cacheFormat = "chunks-v1"
	// The cache is dropped a pack at a time, oldest first.
	packsPerCache = 32
	// maxPacks bounds descriptors, since every process starts a pack of its own.
	maxPacks = 4 * packsPerCache
)

// Cache keeps encoded chunks on disk by their digest, whichever blob they came
// from. It is only ever a shortcut, and is not trusted: a chunk that is lost,
// wrong or could not be written is fetched again.
// Several processes may use one directory.
type Cache struct {
	dir      string
	maxBytes int64

	mu      sync.Mutex
	places  map[[sha256.Size]byte]place
	packs   []*pack // oldest first
	writing *pack
}

// OpenCache opens or creates a cache under root that holds about maxBytes. If
// maxBytes is zero, it takes a tenth of the filesystem, and 10 GiB at most.
func OpenCache(root string, maxBytes int64) (*Cache, error) {
	c := &Cache{dir: filepath.Join(root, cacheFormat), maxBytes: maxBytes, places: map[[sha256.Size]byte]place{}}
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

// Close releases the cache's files. Its Readers must be closed first.
func (c *Cache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.packs {
		p.close()
	}
	c.packs, c.writing = nil, nil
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

// get returns a buffer with what is stored under a digest, or nil.
func (c *Cache) get(sum [sha256.Size]byte) *[]byte {
	at, ok := c.find(sum)
	if !ok {
		return nil
	}
	encoded := getBuffer(int(at.size))
	if _, err := at.pack.data.ReadAt(*encoded, at.offset); err != nil {
		buffers.Put(encoded)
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

// put stores chunks whose bytes follow each other in encoded.
func (c *Cache) put(chunks []Chunk, encoded []byte) {
	p, offset, record := c.reserve(len(encoded), len(chunks))
	if p == nil || p.write(offset, record, chunks, encoded) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 0; i < len(chunks) && !p.closed; i++ {
		c.places[chunks[i].SHA256] = place{p, offset, uint32(chunks[i].BlobLength)}
		offset += chunks[i].BlobLength
	}
}

// reserve claims room in the current pack, so that writes need no lock.
func (c *Cache) reserve(size, chunks int) (p *pack, offset, record int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writing == nil || c.writing.size >= c.maxBytes/packsPerCache {
		p, err := createPack(c.dir)
		if err != nil {
			return nil, 0, 0
		}
		c.writing, c.packs = p, append(c.packs, p)
	}
	p = c.writing
	offset, record = p.size, p.records
	p.size += int64(size)
	p.records += int64(chunks)
	c.evict()
	return p, offset, record
}

// evict drops packs until the rest fits. The newest always stays.
func (c *Cache) evict() {
	var total int64
	for _, p := range c.packs {
		total += p.size
	}
	for len(c.packs) > 1 && (total > c.maxBytes || len(c.packs) > maxPacks) {
		oldest := c.packs[0]
		c.packs, total = c.packs[1:], total-oldest.size
		maps.DeleteFunc(c.places, func(_ [sha256.Size]byte, at place) bool { return at.pack == oldest })
		oldest.remove()
	}
}
