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
	// Decode returns chunk i's bytes only if they match the chunk's digest. The result uses scratch if scratch
	// is large enough, and never shares memory with encoded.
	Decode(i int, encoded, scratch []byte) ([]byte, error)
}

// Reader reads the chunks of one blob through the chunk cache. Concurrent reads of one chunk share a request,
// and a request also fetches the neighbouring chunks that are likely to be read next.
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
	chunks  []chunkState
}

type chunkState struct {
	firstRead, lastRead Moment // zero if no step has read the chunk
	wave                byte   // when it is expected to be read; zero if it is not
	isWarmed            bool
	hasArrived          bool // it was fetched from this blob, not only from another blob with the same content
}

// NewReader returns a Reader whose chunks the cache stores under name. No request is made until the first read.
// cache may be nil if no chunk will be read.
func NewReader(name string, source Source, layout Layout, cache *Cache) *Reader {
	r := &Reader{
		source: source, layout: layout, cache: &cacheWriter{Cache: cache, owner: ownerOf(name)},
		flights: map[int]*flight{}, chunks: make([]chunkState, layout.Len()),
	}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r
}

// Close cancels the requests in progress and waits for them to end.
func (r *Reader) Close() error {
	r.mu.Lock()
	r.cancel(errors.New("the blob was closed"))
	r.mu.Unlock()
	r.transfers.Wait()
	if r.cache.Cache != nil {
		r.cache.recent.drop(func(d *decoded) bool { return d.reader == r })
	}
	return nil
}

// ReadChunk copies chunk i, from offset on, into dest, and returns the number of bytes copied.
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

// TakeWaited returns the total time that ReadChunk calls have waited for the source since the last call of TakeWaited.
func (r *Reader) TakeWaited() time.Duration { return time.Duration(r.waited.Swap(0)) }

// stepDemand is the demand function for a step's reads. They are recorded in the access profile and earn
// read-ahead credit.
func (r *Reader) stepDemand(i int, tryCache bool) *flight {
	r.mu.Lock()
	defer r.mu.Unlock()
	chunk, state := r.layout.Chunk(i), &r.chunks[i]
	if state.firstRead == 0 {
		state.firstRead = r.cache.Now()
		if !r.isPlanned(i) { // a planned chunk earns no credit, because the plan predicts reads better than read-ahead does
			r.ahead.used += chunk.BlobLength
		}
	}
	state.lastRead = Moment(r.cache.clock.Load())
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

// Prefetch starts fetching the given chunks, and returns at once. Neighbouring chunks share a request. Errors
// are ignored, because a later read of the chunk will request it again.
func (r *Reader) Prefetch(chunks []int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var run []int
	for _, i := range slices.Compact(slices.Sorted(slices.Values(chunks))) {
		if !r.missing(i) {
			continue
		}
		if len(run) > 0 && (!r.near(run[len(run)-1], i) || r.blobSpan([]int{run[0], i}) > maxWindow) {
			r.start(run, false, nil)
			run = nil
		}
		run, r.chunks[i].wave = append(run, i), 1
	}
	if len(run) > 0 {
		r.start(run, false, nil)
	}
}

// extend appends to run the wanted chunks that follow it, as long as the request stays within length bytes.
func (r *Reader) extend(run []int, length int64, wanted func(int) bool) []int {
	return r.extendAcross(maxGap, run, length, wanted)
}

func (r *Reader) extendAcross(gap int64, run []int, length int64, wanted func(int) bool) []int {
	blobLimit := r.layout.Chunk(run[0]).BlobOffset + length
	for i := run[0] + 1; i < r.layout.Len() && r.layout.Chunk(i).blobEnd() <= blobLimit && r.gap(run[len(run)-1], i) <= gap; i++ {
		if wanted(i) {
			run = append(run, i)
		}
	}
	return run
}

// blobSpan returns the length of the request for a run. blobBytes returns that length without the gaps.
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

// maxGap is the most bytes that are cheaper to download than another request: two milliseconds at 1 Gbit/s.
const maxGap = 256 << 10

func (r *Reader) near(earlier, later int) bool { return r.gap(earlier, later) <= maxGap }

func (r *Reader) gap(earlier, later int) int64 {
	return r.layout.Chunk(later).BlobOffset - r.layout.Chunk(earlier).blobEnd()
}
