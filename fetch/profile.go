package fetch

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/lazylayer/lazylayer/internal/waves"
)

// Profile says which chunks of a blob were read, and roughly when. It is text,
// and only ever a hint. The empty Profile says that none were.
type Profile string

// readClock orders first reads across Readers.
var readClock atomic.Uint32

// Record returns what each Reader has been asked for so far.
func Record(readers []*Reader) []Profile {
	firstReads := make([][]uint32, len(readers))
	var times []uint32
	for i, r := range readers {
		r.mu.Lock()
		firstReads[i] = r.likelyFirstReads()
		r.mu.Unlock()
		for _, time := range firstReads[i] {
			if time != 0 {
				times = append(times, time)
			}
		}
	}
	slices.Sort(times)
	profiles := make([]Profile, len(readers))
	for i, reads := range firstReads {
		waveOf := make([]byte, len(reads))
		for chunk, time := range reads {
			if time != 0 {
				rank, _ := slices.BinarySearch(times, time)
				waveOf[chunk] = byte(1 + rank*waves.Last/len(times))
			}
		}
		profiles[i] = Profile(waves.Encode(waveOf))
	}
	return profiles
}

// likelyFirstReads lets each warmed chunk fare as the last planned one before
// it that was not warmed, and whose use could therefore be seen.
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

// Replay starts fetching what each Reader's profile lists, what was read first
// going first, and returns at once. Reads overtake it. It returns, for each
// Reader, why its profile was left out, or nil.
func Replay(readers []*Reader, profiles []Profile) []error {
	var plan []plannedRun
	errs := make([]error, len(readers))
	for i, r := range readers {
		if profiles[i] == "" {
			continue
		}
		var waveOf []byte
		if waveOf, errs[i] = waves.Decode(string(profiles[i]), r.layout.Len()); errs[i] == nil {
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

// Waves returns, for each chunk, how early it is expected to be read: 1 is the
// earliest, and 0 not at all.
func (r *Reader) Waves() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.planned)
}

// Expect treats chunk i as if a profile had listed it, but does not fetch it.
func (r *Reader) Expect(i int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.planned[i] = cmp.Or(r.planned[i], waves.Last)
}

// WarmChunk is ReadChunk for a cache above this one, which will hide whether the chunk is used.
func (r *Reader) WarmChunk(ctx context.Context, i int, dest []byte, offset int) (int, error) {
	r.mu.Lock()
	r.warmed[i] = r.isPlanned(i)
	r.mu.Unlock()
	return r.read(ctx, i, dest, offset, func(tryCache bool) *flight { return r.background(i, tryCache, r.plannedAndMissing) })
}
