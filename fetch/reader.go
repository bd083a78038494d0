package fetch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
)

// Chunk is a piece of a blob that can be decoded and verified alone.
type Chunk struct {
	BlobOffset, BlobLength int64
	// Size and SHA256 describe the decoded bytes.
	Size   int
	SHA256 [sha256.Size]byte
}

func (c Chunk) blobEnd() int64 { return c.BlobOffset + c.BlobLength }

// Layout numbers a blob's chunks, in blob order and without overlap.
type Layout interface {
	Len() int
	Chunk(i int) Chunk
	// Decode returns chunk i's bytes only if they match its digest. It may
	// return them in scratch.
	Decode(i int, encoded, scratch []byte) ([]byte, error)
}

// Reader reads the chunks of one blob through a cache. Readers of one chunk
// share a request, and a request takes along the neighbours that are likely to
// be wanted next.
type Reader struct {
	source Source
	layout Layout
	cache  *Cache

	ctx       context.Context // outlives any one read, because requests are shared
	cancel    context.CancelCauseFunc
	transfers sync.WaitGroup

	mu      sync.Mutex
	flights map[int]*flight
	ahead   readAhead
}

// flight is a chunk on its way.
type flight struct {
	wanted bool // guarded by Reader.mu: someone waits for data
	landed chan struct{}
	data   []byte
	err    error
}

// NewReader returns a Reader. It makes no request until it is read.
func NewReader(source Source, layout Layout, cache *Cache) *Reader {
	r := &Reader{source: source, layout: layout, cache: cache, flights: map[int]*flight{}, ahead: newReadAhead(layout.Len())}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r
}

// Close stops the requests under way and waits for them.
func (r *Reader) Close() error {
	r.mu.Lock()
	r.cancel(errors.New("the blob was closed"))
	r.mu.Unlock()
	r.transfers.Wait()
	return nil
}

// ReadChunk copies chunk i, from offset on, into dest, and returns how many
// bytes that were.
func (r *Reader) ReadChunk(ctx context.Context, i int, dest []byte, offset int) (int, error) {
	chunk := r.layout.Chunk(i)
	if offset < 0 || offset > chunk.Size {
		return 0, fmt.Errorf("offset %d is outside a chunk of %d bytes", offset, chunk.Size)
	}
	f := r.demand(i, true)
	if f == nil {
		if n, ok := r.readCached(chunk, dest, offset); ok {
			return n, nil
		}
		f = r.demand(i, false)
	}
	select {
	case <-f.landed:
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
	if f.err != nil {
		return 0, f.err
	}
	return copy(dest, f.data[offset:]), nil
}

func (r *Reader) readCached(chunk Chunk, dest []byte, offset int) (int, bool) {
	if offset == 0 && len(dest) >= chunk.Size {
		return chunk.Size, r.cache.get(chunk.SHA256, dest[:chunk.Size])
	}
	whole := getBuffer(chunk.Size)
	defer buffers.Put(whole)
	if !r.cache.get(chunk.SHA256, *whole) {
		return 0, false
	}
	return copy(dest, (*whole)[offset:]), true
}

// demand returns the flight that brings chunk i, or nil if the cache has it
// and is to be tried.
func (r *Reader) demand(i int, tryCache bool) *flight {
	r.mu.Lock()
	defer r.mu.Unlock()
	chunk := r.layout.Chunk(i)
	next, reached := r.ahead.touch(i, chunk.BlobLength)
	if r.flights[i] == nil && (!tryCache || !r.cache.has(chunk)) {
		run := r.extend([]int{i}, i+1, chunk.BlobOffset+r.ahead.window())
		if len(run) > 1 {
			r.ahead.mark(run[1], run[len(run)-1]+1)
		}
		r.start(run)
	}
	if reached && next < r.layout.Len() && r.ahead.requests < maxRequestsForReadAhead {
		if run := r.extend(nil, next, r.layout.Chunk(next).BlobOffset+r.ahead.window()); len(run) > 0 {
			r.ahead.mark(run[0], run[len(run)-1]+1)
			r.start(run)
		}
	}
	f := r.flights[i]
	if f != nil {
		f.wanted = true
	}
	return f
}

// Prefetch starts fetching the given chunks, and returns at once. Neighbours
// share a request. A failure is left for a later read to meet.
func (r *Reader) Prefetch(chunks []int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var run []int
	for _, i := range slices.Compact(slices.Sorted(slices.Values(chunks))) {
		if !r.missing(i) {
			continue
		}
		if len(run) > 0 && (!r.near(run[len(run)-1], i) || r.layout.Chunk(i).blobEnd()-r.layout.Chunk(run[0]).BlobOffset > maxWindow) {
			r.start(run)
			run = nil
		}
		run = append(run, i)
	}
	if len(run) > 0 {
		r.start(run)
	}
}

// extend adds to run the missing chunks from next on that end within blobLimit.
func (r *Reader) extend(run []int, next int, blobLimit int64) []int {
	for i := next; i < r.layout.Len() && r.layout.Chunk(i).blobEnd() <= blobLimit; i++ {
		if len(run) > 0 && !r.near(run[len(run)-1], i) {
			break
		}
		if r.missing(i) {
			run = append(run, i)
		}
	}
	return run
}

func (r *Reader) missing(i int) bool { return r.flights[i] == nil && !r.cache.has(r.layout.Chunk(i)) }

// near reports whether the bytes between two chunks cost less than a request.
func (r *Reader) near(earlier, later int) bool {
	const maxGap = 128 << 10 // a millisecond at 1 Gbit/s
	return r.layout.Chunk(later).BlobOffset-r.layout.Chunk(earlier).blobEnd() <= maxGap
}
