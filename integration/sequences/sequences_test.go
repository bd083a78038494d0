package sequences

import (
	"flag"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	sequenceCount = flag.Uint64("sequences", 16, "how many sequences TestSequences plays")
	firstSeed     = flag.Uint64("first-seed", 1, "the seed of the first sequence")
	replays       = flag.Int("replays", 12, "how often stock is played again before a difference counts")
	stockTwice    = flag.Bool("stock-twice", false, "play stock against stock, which checks the test itself")
)

func TestSequences(t *testing.T) {
	t.Parallel()
	w := &world{registry: startRegistry(t)}
	w.bases = pushBases(t, w.registry)
	if *onGitHub {
		w.azurite = startAzurite(t)
	}
	tested := harness.Lazylayerd
	if *stockTwice {
		tested = harness.Buildkitd
	}
	for _, program := range []harness.Program{harness.Buildkitd, harness.Buildctl} {
		_, err := host.Path(program)
		require.NoError(t, err)
	}

	total := newTally()
	began := time.Now()
	// Avoid t.Parallel here: TestGrowth mostly waits, and would occupy one of the few parallel slots.
	var running errgroup.Group
	running.SetLimit(runtime.GOMAXPROCS(0))
	for i := range *sequenceCount {
		s := newSequence(*firstSeed + i)
		running.Go(func() error {
			t.Run(fmt.Sprint("seed ", s.seed), func(t *testing.T) { w.check(t, s, tested, total) })
			return nil
		})
	}
	require.NoError(t, running.Wait())

	t.Logf("%d sequences with %d builds, %.1f s each. %d built again after a lazy mount, %d went native, and %d copied in bulk.",
		total.sequences, total.builds, time.Since(began).Seconds()/float64(total.sequences), total.builtOnLazy, total.wentNative, total.copiedInBulk)
	t.Logf("Lines compared: %v", total.compared)
	t.Logf("Lines excused by an extra hit: %v", total.excused)
	for _, event := range slices.Sorted(maps.Keys(total.seeds)) {
		t.Logf("%s: seeds %v", event, slices.Sorted(slices.Values(total.seeds[event])))
	}
	if total.sequences < 10 {
		return
	}
	for event, percent := range maxExcusedPercent {
		assert.LessOrEqual(t, len(total.seeds[event]), 1+total.sequences*percent/100, "too many sequences in which %s", event)
	}
	for _, a := range []aspect{stepsRun, stepsSaw, outputFiles, imageLayers, inlineHits, provenance} {
		assert.Positive(t, total.compared[a], "no sequence had anything to compare of %s", a)
		assert.LessOrEqual(t, total.excused[a], total.compared[a]/5, "extra hits excused too much of %s", a)
	}
	if !*stockTwice {
		assert.Greater(t, total.builtOnLazy, total.sequences/3, "too few sequences had lazily mounted layers")
		assert.Greater(t, total.copiedInBulk, total.sequences/15, "too few sequences had a bulk copy")
	}
}

// Extra hits are rare, so this plays one seed for each cause. A change to the generator may need other seeds.
func TestTheChecksGoOnAfterAnExtraHit(t *testing.T) {
	t.Parallel()
	w := &world{registry: startRegistry(t)}
	w.bases = pushBases(t, w.registry)
	total := newTally()
	for _, seed := range []uint64{86, 161, 275} {
		w.check(t, newSequence(seed), harness.Lazylayerd, total)
	}
	require.NotEmpty(t, total.seeds[extraHits])
}

// maxExcusedPercent caps the share of sequences with each allowed difference, so that a fault cannot hide behind one.
// A run may have one more sequence than that, because short runs vary.
var maxExcusedPercent = map[string]int{stockFailed: 3, stockVaries: 10, extraHits: 12, extraInline: 30, shippedOriginal: 5, namedShipped: 3}

const (
	stockFailed     = "stock failed"
	stockVaries     = "stock agreed only when it was played again"
	extraHits       = "we cached a step that stock ran"
	extraInline     = "our inline cache had a step that stock's lacked"
	namedShipped    = "our provenance named a shipped blob where stock's named an original"
	shippedOriginal = "we shipped a layer's first blob where stock kept one that was forced to zstd"
)

// findStockLike reruns the sequence on stock, because some of stock's results depend on races. A difference is
// excused only if a rerun of stock does the same as we did.
func (w *world) findStockLike(t *testing.T, s sequence, ours recording, first verdict) (stock recording, found bool) {
	if first.differences[0].aspect == failure {
		return recording{}, false
	}
	for range *replays {
		stock, err := w.play(t.Context(), harness.Buildkitd, s.actions)
		require.NoError(t, err)
		if v := compare(s, stock, ours); v.stockErr == nil && len(v.extraHits) <= len(first.extraHits) && (len(v.differences) == 0 || v.last > first.last) {
			return stock, true
		}
	}
	return recording{}, false
}

func (w *world) check(t *testing.T, s sequence, tested harness.Program, total *tally) {
	var stock, ours recording
	var sides errgroup.Group
	sides.Go(func() (err error) { stock, err = w.play(t.Context(), harness.Buildkitd, s.actions); return err })
	sides.Go(func() (err error) { ours, err = w.play(t.Context(), tested, s.actions); return err })
	require.NoError(t, sides.Wait(), s.describe(len(s.actions)-1))

	v := compare(s, stock, ours)
	if len(v.differences) > 0 {
		if again, ok := w.findStockLike(t, s, ours, v); ok {
			total.note(stockVaries, s.seed)
			t.Logf("Stock differed at first, and agreed when it was played again.\n%s", v.report(s, stock, ours))
			stock, v = again, compare(s, again, ours)
		}
	}
	total.count(ours, v)
	if v.stockErr != nil {
		total.note(stockFailed, s.seed)
		t.Logf("%s\nStock failed: %v", s.describe(v.last), v.stockErr)
	}
	if len(v.extraHits) > 0 {
		total.note(extraHits, s.seed)
		t.Logf("%s\nWe cached what stock ran:\n%s", s.describe(v.last), strings.Join(v.extraHits, "\n"))
	}
	for line := range strings.Lines(ours.log) {
		assert.NotContains(t, line, "one by one", "a bulk copy gave up.\n%s", s.describe(v.last))
	}
	if v.namedShipped {
		total.note(namedShipped, s.seed)
	}
	if v.shippedOriginal {
		total.note(shippedOriginal, s.seed)
	}
	if v.hasExtraInlineResults {
		total.note(extraInline, s.seed)
	}
	for _, d := range v.differences {
		total.note("DIFFERENT: "+string(d.aspect), s.seed)
	}
	if len(v.differences) > 0 {
		t.Error(v.report(s, stock, ours))
	}
}

// tally collects the counts for the summary of a run.
type tally struct {
	mu                                                       sync.Mutex
	sequences, builds, builtOnLazy, wentNative, copiedInBulk int
	// seeds lists, for each event, the seeds in which it happened.
	seeds             map[string][]uint64
	compared, excused map[aspect]int
}

func newTally() *tally {
	return &tally{seeds: map[string][]uint64{}, compared: map[aspect]int{}, excused: map[aspect]int{}}
}

func (t *tally) note(event string, seed uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(t.seeds[event], seed) {
		t.seeds[event] = append(t.seeds[event], seed)
	}
}

func (t *tally) count(r recording, v verdict) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sequences++
	for a, lines := range v.compared {
		t.compared[a] += lines
	}
	for a, lines := range v.excused {
		t.excused[a] += lines
	}
	for _, o := range r.outcomes {
		t.builds += len(o.builds)
	}
	firstLazy := slices.IndexFunc(r.outcomes, func(o outcome) bool {
		return slices.ContainsFunc(o.builds, func(b result) bool { return b.mountedLazily })
	})
	if firstLazy >= 0 && firstLazy < len(r.outcomes)-1 {
		t.builtOnLazy++
	}
	if slices.ContainsFunc(r.outcomes, func(o outcome) bool { return o.wentNative }) {
		t.wentNative++
	}
	if slices.ContainsFunc(r.outcomes, func(o outcome) bool { return o.copiedInBulk }) {
		t.copiedInBulk++
	}
}
