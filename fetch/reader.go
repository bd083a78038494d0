package fetch

import (
	"context"
	"crypto/sha256"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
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
	// Decode returns chunk i's bytes only if they match its digest. It returns
	// them in scratch if that is large enough, and never in encoded.
	Decode(i int, encoded, scratch []byte) ([]byte, error)
}

// Reader reads the chunks of one blob through a cache. Readers of one chunk
// share a request, and a request takes along the neighbours that are likely to
// be wanted next.
type Reader struct {
	source Source
	layout Layout
	cache  *cacheWriter

	ctx       context.Context // outlives any one read, because requests are shared
	cancel    context.CancelCauseFunc
	transfers sync.WaitGroup
	waited    atomic.Int64

	mu      sync.Mutex
	flights map[int]*flight
	ahead   readAhead
	// Per chunk: when it was first and last read, by readClock, and the wave in
	// which it is prefetched. Zero is never.
	firstRead []uint32
	lastRead  []uint32
	planned   []byte
	warmed    []bool
	arrived   []bool // from this blob, and not only from another with the same content
}

// NewReader returns a Reader whose chunks the cache keeps under name. It makes no request until it is read.
func NewReader(name string, source Source, layout Layout, cache *Cache) *Reader {
	r := &Reader{
		source: source, layout: layout, cache: &cacheWriter{Cache: cache, owner: ownerOf(name)}, flights: map[int]*flight{},
		firstRead: make([]uint32, layout.Len()), planned: make([]byte, layout.Len()), warmed: make([]bool, layout.Len()),
		arrived: make([]bool, layout.Len()), lastRead: make([]uint32, layout.Len()),
	}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r
}

// Close stops the requests under way and waits for them.
func (r *Reader) Close() error {
	r.mu.Lock()
	r.cancel(errors.New("the blob was closed"))
	r.mu.Unlock()
	r.transfers.Wait()
	recent.drop(func(d *decoded) bool { return d.reader == r })
	return nil
}

// ReadChunk copies chunk i, from offset on, into dest, and returns how many
// bytes that were.
func (r *Reader) ReadChunk(ctx context.Context, i int, dest []byte, offset int) (int, error) {
	var missed time.Time
	n, err := r.read(ctx, i, dest, offset, func(tryCache bool) *flight {
		f := r.stepDemand(i, tryCache)
		if f != nil && missed.IsZero() {
			missed = time.Now()
		}
		return f
	})
	if !missed.IsZero() {
		r.waited.Add(int64(time.Since(missed)))
	}
	return n, err
}

// TakeWaited returns how long calls of ReadChunk have waited for the source, in
// sum, since it was last called.
func (r *Reader) TakeWaited() time.Duration { return time.Duration(r.waited.Swap(0)) }

// stepDemand is the demand of a step, which is recorded and earns read-ahead.
func (r *Reader) stepDemand(i int, tryCache bool) *flight {
	r.mu.Lock()
	defer r.mu.Unlock()
	chunk := r.layout.Chunk(i)
	// What was foreseen earns no read-ahead: whoever foresaw it knows better.
	if r.firstRead[i] == 0 {
		if r.firstRead[i] = readClock.Add(1); !r.isPlanned(i) {
			r.ahead.used += chunk.BlobLength
		}
	}
	r.lastRead[i] = readClock.Load()
	switch {
	case r.flights[i] != nil || tryCache && r.cache.has(chunk):
	case r.isPlanned(i):
		r.start(r.extend([]int{i}, maxWindow, r.plannedAndMissing), true, nil)
	default:
		r.ahead.miss()
		run := r.extend([]int{i}, r.ahead.window(), r.missing)
		r.ahead.next, r.ahead.finished = run[len(run)-1]+1, false
		r.ahead.fetched += r.blobBytes(run)
		r.start(run, true, nil)
	}
	if r.ahead.misses > 0 && r.ahead.due() && !r.ahead.running && r.ctx.Err() == nil {
		r.ahead.running = true
		r.transfers.Go(r.spendCredit)
	}
	return r.watch(i)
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
			r.start(run, false, nil)
			run = nil
		}
		run, r.planned[i] = append(run, i), 1
	}
	if len(run) > 0 {
		r.start(run, false, nil)
	}
}

// extend adds the wanted chunks that follow run, up to a request of length bytes.
func (r *Reader) extend(run []int, length int64, wanted func(int) bool) []int {
	blobLimit := r.layout.Chunk(run[0]).BlobOffset + length
	for i := run[0] + 1; i < r.layout.Len() && r.layout.Chunk(i).blobEnd() <= blobLimit && r.near(run[len(run)-1], i); i++ {
		if wanted(i) {
			run = append(run, i)
		}
	}
	return run
}

// blobSpan is the length of the request for a run, and blobBytes the part without gaps.
func (r *Reader) blobSpan(run []int) int64 {
	return r.layout.Chunk(run[len(run)-1]).blobEnd() - r.layout.Chunk(run[0]).BlobOffset
}

func (r *Reader) blobBytes(run []int) (total int64) {
	for _, i := range run {
		total += r.layout.Chunk(i).BlobLength
	}
	return total
}

func (r *Reader) missing(i int) bool { return r.flights[i] == nil && !r.cache.has(r.layout.Chunk(i)) }

// near reports whether the bytes between two chunks cost less than a request.
func (r *Reader) near(earlier, later int) bool {
	const maxGap = 256 << 10 // two milliseconds at 1 Gbit/s
	return r.layout.Chunk(later).BlobOffset-r.layout.Chunk(earlier).blobEnd() <= maxGap
}
