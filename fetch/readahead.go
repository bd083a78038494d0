package fetch

import (
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	minWindow = 32 << 10
	// maxWindow is the longest request.
	maxWindow = 4 << 20
	// maxLead is how far reading alone lets fetching run ahead.
	maxLead = 32 << 20
	// freeMisses earn nothing: any step has a few.
	freeMisses = 4

	// speculativeBytes fill a gigabit link, and are all that a read which a
	// process waits for can find ahead of it.
	speculativeBytes = 12 << 20
	// maxSpeculativeRequests leaves some of a registry's connections to such reads.
	maxSpeculativeRequests = 12
)

// speculation admits requests that nobody waits for yet, from all Readers in turn.
var speculation = semaphore.NewWeighted(speculativeBytes)

// readAhead decides how much to fetch beyond what was asked for. Fetching spends
// credit. Reading earns it, so a step that uses what arrives ends up streaming
// the blob. So does waiting: a miss earns what the link could have carried
// meanwhile, so many scattered reads cost at most twice the whole blob's time.
type readAhead struct {
	used, waited, fetched int64 // blob bytes
	misses                int

	next     int  // the chunk to go on from
	running  bool // a goroutine is spending the credit
	finished bool // it found nothing missing

	latency  time.Duration // the shortest wait for a first byte
	carried  int64
	carrying time.Duration
}

func (a *readAhead) credit() int64 { return a.used + min(a.used, maxLead) + a.waited - a.fetched }

// window is the length of a request for a missed chunk.
func (a *readAhead) window() int64 { return min(max(a.credit(), minWindow), maxWindow) }

// stride is the length of a speculative request. It grows, so that requests stay few.
func (a *readAhead) stride() int64 { return min(max(a.fetched/2, 2*minWindow), maxWindow) }

func (a *readAhead) due() bool { return !a.finished && a.credit() >= a.stride() }

func (a *readAhead) miss() {
	// Until requests have measured the link, it is taken for a gigabit.
	const assumedBytes, assumedTime = 4 << 20, 32 * time.Millisecond
	if a.misses++; a.misses > freeMisses {
		a.waited += int64(float64(a.carried+assumedBytes) * a.latency.Seconds() / (a.carrying + assumedTime).Seconds())
	}
}

// measure takes in a request that has ended.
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

// nextStride returns nil, and so ends the read-ahead, if no request is due.
func (r *Reader) nextStride() []int {
	a, count := &r.ahead, r.layout.Len()
	for skipped := 0; a.due(); skipped++ {
		// Another tool's chunk may be too long for a guess.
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

// speculate waits for room on the link, and only then has choose pick a run of
// about size bytes, under the lock. It reports whether it started one.
func (r *Reader) speculate(size int64, choose func() []int) bool {
	weight := min(max(size, speculativeBytes/maxSpeculativeRequests), maxWindow)
	if speculation.Acquire(r.ctx, weight) != nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	run := choose()
	if len(run) == 0 {
		speculation.Release(weight)
		return false
	}
	r.start(run, false, func() { speculation.Release(weight) })
	return true
}
