package cachemounts

// A tool such as make or cargo trusts an output that is newer than its inputs. But an input keeps the time of its
// checkout, or of the build whose COPY is a hit, and that can be before another commit wrote the mount. So before a
// step runs, whatever earlier builds left in the mount is made older than every input that has changed.
//
// What a build has just written itself keeps its times, as on a fresh stock builder.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/moby/buildkit/session"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// inputsKey and listingKey name data that BuildKit stores with the mount's record. They are part of the format.
const (
	inputsKey  = "lazylayer.inputs-v1"
	listingKey = "lazylayer.listing-v1"
)

const noTime = math.MinInt64

// keyedByContent lists the usual targets of caches whose tools look an entry up by hash or version. Their times say only
// when an entry was last used or fetched, so older times would make the tools delete entries or fetch them again.
var keyedByContent = parsePatterns("*/go-build;*/pkg/mod;*/.npm;*/.cache/pip;*/.cache/ccache;*/.ccache;" +
	"*cargo/registry;*cargo/git;*cargo/git/db;/var/cache/apt;/var/lib/apt;/var/lib/apt/lists;/var/cache/apk")

func mayCompareTimes(target string) bool { return !keyedByContent.matchAny(target) }

// ages is what is known about the times in a mount. Times without a type are in seconds.
type ages struct {
	// since separates what earlier builds wrote from what the running builds write.
	since time.Time
	// newest is the latest time of what was written before since, or noTime.
	newest int64
	// writers are the sessions that have had the mount since then, and lastWrite is when a step last released it.
	writers   []string
	lastWrite time.Time

	isCargoTarget, tracksHeaders bool
}

// errInUse means that the mount must change before the step can have it, and other steps are using it.
var errInUse = errors.New("it is in use")

// recordedInputs returns nil if the mount's inputs are not tracked. It then behaves as in stock.
func (m *mount) recordedInputs() *inputs.Record {
	if m.inputs == nil {
		if text, _ := m.record.GetExternal(inputsKey); len(text) > 0 {
			m.inputs = inputs.Decode(text)
		}
	}
	return m.inputs
}

func (m *mount) saveInputs(ctx context.Context) error {
	return m.record.SetExternal(inputsKey, m.inputs.Encode(m.manager.byDigests(ctx)))
}

// forgetInputs makes all inputs of the next step count as changed.
func (m *mount) forgetInputs() error {
	m.inputs = nil
	if m.recordedInputs() == nil {
		return nil
	}
	m.inputs = nil
	return m.record.SetExternal(inputsKey, []byte{})
}

// ageFor prepares the mount's times for a step.
func (m *mount) ageFor(ctx context.Context, step *attempt, users []*Build, targets []string) error {
	if !slices.ContainsFunc(targets, mayCompareTimes) {
		return m.forgetInputs()
	}
	if m.recordedInputs() == nil {
		if m.seed == nil && !slices.ContainsFunc(users, (*Build).carriesMounts) {
			return nil
		}
		m.inputs = &inputs.Record{}
	}
	name, err := m.nameIn(ctx, step.sessions)
	if err != nil { // such a mount is neither restored nor exported
		return context.Cause(ctx)
	}
	sessions := session.AllSessionIDs(step.sessions)
	if m.steps == 0 {
		m.findNewest(ctx, name, sessions)
	}
	m.ages.writers = union(m.ages.writers, sessions)
	if err := m.pairWithOthers(ctx, step, users); err != nil {
		return err
	}
	view, listErr := step.view()
	if listErr != nil && (ctx.Err() != nil || layer.ErrorIn(listErr) != nil) {
		return listErr
	}
	changes := m.inputs.Compare(view, m.manager.byDigests(ctx))
	if listErr != nil || changes.Oldest <= m.ages.newest {
		if err := m.makeOlder(ctx, name, users, changes, listErr); err != nil {
			return err
		}
		changes = m.inputs.Compare(view, m.manager.byDigests(ctx))
	}
	// The record must be saved before the step writes anything, in case the daemon is killed.
	isChanged := m.offerEarlierTimes(step, sessions, &changes)
	if m.inputs.Update(changes, m.newestOfAll()) || isChanged || !m.areInputsSaved {
		err = m.saveInputs(ctx)
		m.areInputsSaved = err == nil
	}
	return err
}

// makeOlder backdates the mount. It empties the mount if that fails, or if listErr says that the changes are not known.
func (m *mount) makeOlder(ctx context.Context, name storedmount.Name, users []*Build, changes inputs.Changes,
	listErr error,
) error {
	if m.ages.newest == noTime {
		m.inputs, m.areInputsSaved = &inputs.Record{}, false
		return nil
	} else if m.steps > 0 {
		return errInUse
	}
	cause := listErr
	if cause == nil {
		date := time.Unix(changes.Oldest, 0).UTC().Format(time.RFC3339)
		err := m.backdate(ctx, name, changes.Oldest)
		if err == nil {
			builds.Tell(ctx, fmt.Sprintf("cache mount %s is made older than %.200q, which has changed and is dated %s",
				name, changes.OldestPath, date))
			return nil
		} else if ctx.Err() != nil {
			return err
		}
		cause = fmt.Errorf("%.200s has changed and is dated %s: %w", changes.OldestPath, date, err)
	}
	return m.emptyForTimes(ctx, users, cause)
}

func (m *mount) emptyForTimes(ctx context.Context, users []*Build, cause error) error {
	if m.steps > 0 {
		return errInUse
	}
	warn(ctx, users, "cache mount "+m.label()+" starts empty, so that nothing in it looks up to date", cause)
	writers := m.ages.writers
	err := m.empty(ctx)
	m.ages.since, m.ages.writers = time.Now(), writers
	return err
}

// newestOfAll also counts what the running builds have written, or are writing.
func (m *mount) newestOfAll() int64 {
	if m.steps > 0 {
		return inputs.Never
	} else if !m.ages.lastWrite.IsZero() {
		return max(m.ages.newest, m.ages.lastWrite.Unix())
	}
	return m.ages.newest
}

// findNewest makes all that the mount holds count as an earlier build's, unless the sessions have just written to it.
func (m *mount) findNewest(ctx context.Context, name storedmount.Name, sessions []string) {
	isUnused := !m.ages.since.IsZero() && m.ages.lastWrite.IsZero()
	if isUnused || slices.ContainsFunc(m.ages.writers, func(id string) bool { return slices.Contains(sessions, id) }) {
		return
	}
	since := time.Now()
	m.ages = ages{since: since, newest: noTime}
	tree, err := m.scan(ctx, name)
	if err != nil {
		m.ages.newest = m.lastUsed().Unix()
	} else if count, _ := tree.Usage(); !name.IsBlank(count) {
		m.ages.newest, m.ages.isCargoTarget, m.ages.tracksHeaders = tree.Newest(since), tree.IsCargoTarget(), tree.TracksHeaders()
	}
}

// backdate makes what earlier builds wrote older than the given second.
func (m *mount) backdate(ctx context.Context, name storedmount.Name, before int64) error {
	tree, err := m.scan(ctx, name)
	if err != nil {
		return err
	}
	s, _ := stateOf(m.record)
	if err := m.saveState(state{}); err != nil { // a mount whose times have moved in part must not be used
		return err
	}
	m.known = m.known.Clone()
	if err := tree.Backdate(m.ages.since, before, m.known); err != nil {
		return err
	}
	m.ages.newest = before - 1
	if m.seed == nil {
		return m.clearState()
	}
	m.seed.unmount(ctx)
	if err := m.seed.files.Write(storedmount.Encode(tree.Root)); err != nil {
		return err
	}
	return m.saveState(s)
}
