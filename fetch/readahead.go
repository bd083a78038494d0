package fetch

import (
	"time"
)

const (
	minWindow = 32 << 10
	// maxWindow is the maximum length of a request.
	maxWindow = 4 << 20
	// maxLead limits how far read-ahead can get ahead of the reader on the credit earned by reading alone.
	maxLead = 32 << 20
	// freeMisses is the number of initial cache misses that earn no credit, because every step has a few.
	freeMisses = 4

	// speculativeBytes limits the speculative data in flight. It is enough to fill a gigabit link, and is the
	// most that can be queued ahead of a read that a process is waiting for.
	speculativeBytes = 12 << 20
	// maxSpeculativeRequests leaves some of a registry's connections free for reads that a process is waiting for.
	maxSpeculativeRequests = 12
)

// readAhead decides how much to fetch beyond what was asked for, by keeping a credit in bytes. Fetching spends
// credit. Reading earns credit, so a step that uses what arrives ends up streaming the blob. A cache miss also
// earns credit: the bytes that the link could have carried during the wait. So many scattered reads take at
// most twice as long as downloading the whole blob.
type readAhead struct {
	used, waited, fetched int64 // blob bytes
	misses                int

	next     int  // the chunk at which read-ahead continues
	running  bool // a goroutine is spending the credit
	finished bool // read-ahead found no missing chunk

	latency  time.Duration // the shortest wait for a first byte
	carried  int64
	carrying time.Duration
}

func (a *readAhead) credit() int64 { return a.used + min(a.used, maxLead) + a.waited - a.fetched }

// window is the length of a request for a missed chunk.
func (a *readAhead) window() int64 { return min(max(a.credit(), minWindow), maxWindow) }

// stride is the length of a speculative request. It grows with the bytes fetched, to keep the number of requests low.
func (a *readAhead) stride() int64 { return min(max(a.fetched/2, 2*minWindow), maxWindow) }

func (a *readAhead) due() bool { return !a.finished && a.credit() >= a.stride() }

func (a *readAhead) miss() {
	// Assume a gigabit link until requests have measured the real speed.
	const assumedBytes, assumedTime = 4 << 20, 32 * time.Millisecond
	a.misses++
	if a.misses > freeMisses {
		a.waited += int64(float64(a.carried+assumedBytes) * a.latency.Seconds() / (a.carrying + assumedTime).Seconds())
	}
}

// measure records the latency and throughput of a finished request.
func (a *readAhead) measure(latency, carrying time.Duration, bytes int64) {
	if a.latency == 0 || latency < a.latency {
		a.latency = latency
	}
	a.carried, a.carrying = a.carried+bytes, a.carrying+carrying
}

// spendCredit reads ahead for as long as the credit lasts.
func (r *Reader) spendCredit() {
	for r.speculate(maxWindow, r.nextStride) {
	}
}

// nextStride returns the chunks for the next read-ahead request. If no request is due it returns nil, which
// ends the read-ahead.
func (r *Reader) nextStride() []int {
	a, count := &r.ahead, r.layout.Len()
	for skipped := 0; a.due(); skipped++ {
		// Skip a chunk that is too long to fetch speculatively. Other tools can write such chunks.
		if i := (a.next + skipped) % count; r.missing(i) && r.layout.Chunk(i).BlobLength <= maxWindow {
			run := r.extend([]int{i}, a.stride(), r.missing)
			a.next = run[len(run)-1] + 1
			a.fetched += r.blobBytes(run)
			return run
		}
		a.finished = skipped == count
	}
	a.running = false
	return nil
}

// speculate waits until the speculation limit allows a request of about size bytes. It then calls choose, with
// r.mu held, to pick the chunks. It reports whether it started a request.
func (r *Reader) speculate(size int64, choose func() []int) bool {
	weight := min(max(size, speculativeBytes/maxSpeculativeRequests), maxWindow)
	if r.cache.speculation.Acquire(r.ctx, weight) != nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	run := choose()
	if len(run) == 0 {
		r.cache.speculation.Release(weight)
		return false
	}
	r.start(run, false, func() { r.cache.speculation.Release(weight) })
	return true
}
