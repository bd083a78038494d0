package fetch

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/lazylayer/lazylayer/internal/profiles"
)

// Profile is an access profile: it says which chunks of a blob were read, and roughly when. It is text, and
// only ever a hint. The empty Profile means that no chunk was read.
type Profile string

// readClock is a counter that orders the first reads of chunks across all Readers.
var readClock atomic.Uint32

// Record returns the access profile of each Reader, covering all reads so far.
func Record(readers []*Reader) []Profile {
	firstReads := make([][]uint32, len(readers))
	for i, r := range readers {
		r.mu.Lock()
		firstReads[i] = r.likelyFirstReads()
		r.mu.Unlock()
	}
	encoded := make([]Profile, len(readers))
	for i, waveOf := range wavesOf(firstReads) {
		encoded[i] = Profile(profiles.Encode(waveOf))
	}
	return encoded
}

// wavesOf converts read times to wave numbers. It ranks the chunks of all blobs together.
func wavesOf(reads [][]uint32) [][]byte {
	times := slices.DeleteFunc(slices.Concat(reads...), func(time uint32) bool { return time == 0 })
	slices.Sort(times)
	all := make([][]byte, len(reads))
	for i := range reads {
		all[i] = make([]byte, len(reads[i]))
		for chunk, time := range reads[i] {
			if time != 0 {
				rank, _ := slices.BinarySearch(times, time)
				all[i][chunk] = byte(1 + rank*profiles.Last/len(times))
			}
		}
	}
	return all
}

// Moment is a point in the order of this process's reads.
type Moment uint32

// Now returns a Moment that comes before all later reads.
func Now() Moment { return Moment(readClock.Add(1)) }

// ReadsSince returns one byte for each chunk of each Reader. A chunk that was read after start has 1 to 16,
// where 1 is the earliest. Any other chunk has 255 if it was read before start, 254 if it was only warmed, and
// otherwise 0.
func ReadsSince(readers []*Reader, start Moment) [][]byte {
	reads, hidden := make([][]uint32, len(readers)), make([][]byte, len(readers))
	for i, r := range readers {
		reads[i], hidden[i] = make([]uint32, r.layout.Len()), make([]byte, r.layout.Len())
		r.mu.Lock()
		for chunk, first := range r.firstRead {
			switch {
			case r.lastRead[chunk] >= uint32(start):
				reads[i][chunk] = max(first, uint32(start))
			case first != 0:
				hidden[i][chunk] = profiles.ReadBefore
			case r.warmed[chunk]:
				hidden[i][chunk] = profiles.Warmed
			}
		}
		r.mu.Unlock()
	}
	seen := wavesOf(reads)
	for i := range seen {
		for chunk := range seen[i] {
			seen[i][chunk] |= hidden[i][chunk]
		}
	}
	return seen
}

// likelyFirstReads returns each chunk's first read time, with an estimate for warmed chunks, whose reads are
// not visible here. A warmed chunk takes the time of the nearest earlier chunk that was planned but not warmed.
func (r *Reader) likelyFirstReads() []uint32 {
	reads := slices.Clone(r.firstRead)
	var witness uint32
	for i := range reads {
		if r.warmed[i] {
			reads[i] = cmp.Or(reads[i], witness)
		} else if r.isPlanned(i) {
			witness = reads[i]
		}
	}
	return reads
}

// plannedRun is one request of a replay.
type plannedRun struct {
	reader *Reader
	chunks []int
	wave   byte
}

// Replay starts fetching the chunks in each Reader's profile, earliest reads first, and returns at once. Actual
// reads take priority over these requests. For each Reader, Replay returns the reason why its profile was
// ignored, or nil.
func Replay(readers []*Reader, encoded []Profile) []error {
	var plan []plannedRun
	errs := make([]error, len(readers))
	for i, r := range readers {
		if encoded[i] == "" {
			continue
		}
		var waveOf []byte
		if waveOf, errs[i] = profiles.Decode(string(encoded[i]), r.layout.Len()); errs[i] == nil {
			plan = append(plan, r.plan(waveOf)...)
		}
	}
	slices.SortStableFunc(plan, func(a, b plannedRun) int { return cmp.Compare(a.wave, b.wave) })
	go func() {
		for _, run := range plan {
			r := run.reader
			r.speculate(r.blobSpan(run.chunks), func() []int {
				return slices.DeleteFunc(run.chunks, func(i int) bool { return !r.missing(i) })
			})
		}
	}()
	return errs
}

func (r *Reader) plan(waveOf []byte) (plan []plannedRun) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, wave := range waveOf {
		r.planned[i] = max(r.planned[i], wave)
	}
	for i := 0; i < len(waveOf); i++ {
		if r.plannedAndMissing(i) {
			run := plannedRun{reader: r, chunks: r.extend([]int{i}, maxWindow, r.plannedAndMissing), wave: r.planned[i]}
			for _, i = range run.chunks {
				run.wave = min(run.wave, r.planned[i])
			}
			plan = append(plan, run)
		}
	}
	return plan
}

func (r *Reader) isPlanned(i int) bool { return r.planned[i] != 0 }

func (r *Reader) plannedAndMissing(i int) bool { return r.isPlanned(i) && r.missing(i) }

// Waves returns, for each chunk, how early it is expected to be read. 1 is the earliest, and 0 means that no
// read is expected.
func (r *Reader) Waves() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.planned)
}

// Expect treats chunk i as if a profile had listed it, but does not fetch it.
func (r *Reader) Expect(i int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.planned[i] = cmp.Or(r.planned[i], profiles.Last)
}

// WarmChunk is like ReadChunk, for a read that only fills a higher cache such as the kernel's page cache. That
// cache will then hide from the Reader whether a step uses the chunk.
func (r *Reader) WarmChunk(ctx context.Context, i int, dest []byte, offset int) (int, error) {
	r.mu.Lock()
	r.warmed[i] = r.isPlanned(i)
	r.mu.Unlock()
	return r.read(ctx, i, dest, offset, func(tryCache bool) *flight { return r.background(i, tryCache, r.plannedAndMissing) })
}
