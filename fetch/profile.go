package fetch

import (
	"cmp"
	"context"
	"slices"
)

// A chunk's wave says how early a step reads the chunk, from 1 to LastWave. Zero means that the step does not read it.
// [ReadsSince] may give one of the other values instead, if a higher cache has hidden whether the step read the chunk.
const (
	LastWave = 16
	// Warmed marks a chunk that only [Reader.WarmChunk] has read.
	Warmed = 254
	// ReadBefore marks a chunk that an earlier step read.
	ReadBefore = 255
)

// Moment is a point in the order of the reads through one Cache. The zero Moment comes before all of them.
type Moment uint32

// Now returns a Moment that comes before all later reads.
func (c *Cache) Now() Moment { return Moment(c.clock.Add(1)) }

// ReadsSince returns the wave in which each chunk of each Reader was read after start. It ranks the chunks of all
// Readers together, so they must share a Cache.
func ReadsSince(readers []*Reader, start Moment) [][]byte {
	type read struct {
		wave *byte
		time Moment
	}
	var reads []read
	seen := make([][]byte, len(readers))
	for i, r := range readers {
		seen[i] = make([]byte, r.layout.Len())
		r.mu.Lock()
		for n, chunk := range r.chunks {
			switch {
			case chunk.firstRead != 0 && chunk.lastRead >= start:
				reads = append(reads, read{&seen[i][n], max(chunk.firstRead, start)})
			case chunk.firstRead != 0:
				seen[i][n] = ReadBefore
			case chunk.isWarmed:
				seen[i][n] = Warmed
			}
		}
		r.mu.Unlock()
	}
	slices.SortFunc(reads, func(a, b read) int { return cmp.Compare(a.time, b.time) })
	rank := 0 // reads at the same time share a rank
	for i, read := range reads {
		if read.time != reads[rank].time {
			rank = i
		}
		*read.wave = byte(1 + rank*LastWave/len(reads))
	}
	return seen
}

// Plan gives the wave in which each of a Reader's chunks is expected to be read.
type Plan struct {
	Reader *Reader
	Waves  []byte
	// MaxGap, if not zero, lowers how many unwanted bytes in a row a request may fetch to save another request.
	MaxGap int64
}

// plannedRun is one request of a replay.
type plannedRun struct {
	reader *Reader
	chunks []int
	wave   byte
}

// Replay starts fetching the planned chunks, earliest wave first, and returns at once. Actual reads take priority
// over these requests.
func Replay(plans []Plan) {
	var runs []plannedRun
	for _, plan := range plans {
		runs = append(runs, plan.Reader.plan(plan.Waves, cmp.Or(plan.MaxGap, maxGap))...)
	}
	slices.SortStableFunc(runs, func(a, b plannedRun) int { return cmp.Compare(a.wave, b.wave) })
	go func() {
		for _, run := range runs {
			r := run.reader
			r.speculate(r.blobSpan(run.chunks), func() []int {
				return slices.DeleteFunc(run.chunks, func(i int) bool { return !r.missing(i) })
			})
		}
	}()
}

func (r *Reader) plan(waveOf []byte, gap int64) (plan []plannedRun) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, wave := range waveOf {
		r.chunks[i].wave = max(r.chunks[i].wave, wave)
	}
	for i := 0; i < len(waveOf); i++ {
		if r.plannedAndMissing(i) {
			run := plannedRun{reader: r, chunks: r.extendAcross(gap, []int{i}, maxWindow, r.plannedAndMissing), wave: r.chunks[i].wave}
			for _, i = range run.chunks {
				run.wave = min(run.wave, r.chunks[i].wave)
			}
			plan = append(plan, run)
		}
	}
	return plan
}

func (r *Reader) isPlanned(i int) bool { return r.chunks[i].wave != 0 }

func (r *Reader) plannedAndMissing(i int) bool { return r.isPlanned(i) && r.missing(i) }

// Waves returns, for each chunk, how early it is expected to be read. 1 is the earliest, and 0 means that no
// read is expected.
func (r *Reader) Waves() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	waveOf := make([]byte, len(r.chunks))
	for i, chunk := range r.chunks {
		waveOf[i] = chunk.wave
	}
	return waveOf
}

// Expect treats chunk i as if a Plan had listed it, but does not fetch it.
func (r *Reader) Expect(i int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.chunks[i].wave = cmp.Or(r.chunks[i].wave, LastWave)
}

// WarmChunk is like ReadChunk, for a read that only fills a higher cache such as the kernel's page cache. That
// cache will then hide from the Reader whether a step uses the chunk.
func (r *Reader) WarmChunk(ctx context.Context, i int, dest []byte, offset int) (int, error) {
	r.mu.Lock()
	r.chunks[i].isWarmed = r.isPlanned(i)
	r.mu.Unlock()
	return r.read(ctx, i, dest, offset, func(tryCache bool) *flight { return r.background(i, tryCache, r.plannedAndMissing) })
}
