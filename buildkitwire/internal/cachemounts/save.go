package cachemounts

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// maxWaitForSteps is how long an export waits for a mount that other builds' steps are writing to.
const maxWaitForSteps = 30 * time.Second

// errNothingToSave means that the mount has been dropped, or that no step has used it yet.
var errNothingToSave = errors.New("it has no files")

// saveKey lets the exports of one build share their work.
type saveKey struct {
	mount   *mount
	earlier digest.Digest
	maxSize int64
	mayTrim bool
}

func (m *mount) lastUsed() time.Time { return compat.LastUsed(m.record) }

// mountsToSave returns the wanted mounts that the build's own steps have opened, one for each name. With
// sharing=private, several mounts can have the same name. The most recently used is then preferred.
func (b *Build) mountsToSave(ctx context.Context, isWanted func(id string) bool) map[storedmount.Name]*mount {
	byName := map[storedmount.Name]*mount{}
	for _, m := range b.openedMounts() {
		if m.id() == "" || !isWanted(m.id()) { // --no-cache takes the ID from a mount
			continue
		}
		name, err := m.nameIn(ctx, session.NewGroup(b.Session()))
		if err != nil {
			reportAsNotExported(ctx, name, err)
		} else if other := byName[name]; other == nil || m.lastUsed().After(other.lastUsed()) {
			byName[name] = m
		}
	}
	return byName
}

// save stores a mount. earlier is the mount's imported copy, or the zero value if no import has the mount.
func (b *Build) save(ctx context.Context, m *mount, name storedmount.Name, earlier storedmount.Stored, options *ExportOptions) (storedmount.Saved, error) {
	key := saveKey{m, earlier.Listing.Digest, options.maxSize, options.trim.match(name.ID)}
	once, _ := b.saves.LoadOrStore(key, sync.OnceValues(func() (storedmount.Saved, error) {
		if err := m.awaitSteps(ctx, name); err != nil {
			return storedmount.Saved{}, err
		}
		defer m.unlock()
		b.saving.Lock()
		defer b.saving.Unlock()
		saved, err := b.saveInTurn(ctx, m, name, earlier, storedmount.SaveOptions{MaxSize: key.maxSize, MayTrim: key.mayTrim})
		if errors.Is(err, storedmount.ErrTooLarge) {
			err = fmt.Errorf("%w of %s, so the next fresh builder starts it empty; see %s and %s", err, size(key.maxSize), maxSizeAttribute, trimAttribute)
		}
		return saved, err
	}))
	return once()
}

// awaitSteps waits until no step is using the mount, and locks it. Saving a mount while a step writes to it could
// store a partly written file.
func (m *mount) awaitSteps(ctx context.Context, name storedmount.Name) error {
	if m.tryLockUnused() {
		return nil
	}
	builds.Show(ctx, "cache mount "+name.String()+" is in use by another build; waiting")
	ctx, cancel := context.WithTimeoutCause(ctx, maxWaitForSteps, fmt.Errorf("another build has been using it for %v", maxWaitForSteps))
	defer cancel()
	return m.lockUnused(ctx)
}

func (b *Build) saveInTurn(ctx context.Context, m *mount, name storedmount.Name, earlier storedmount.Stored, options storedmount.SaveOptions) (saved storedmount.Saved, err error) {
	manager := b.manager
	if s, isSet := stateOf(m.record); m.isNew.Load() || isSet && s.Below == nil {
		return saved, errNothingToSave
	} else if isSet {
		if err := m.loadSeed(ctx, s, []*Build{b}); err != nil {
			return saved, err
		}
		options.Packs, options.RecordedAt = m.seed.Packs, b.Start
		if options.Recorded, err = manager.Lazy.Reads(ctx, m.seed.Layers()); err != nil {
			bklog.G(ctx).Warnf("cache mount %s keeps its old access profile: %v", name, err)
		}
	}
	start := time.Now()
	root, _, err := m.scan(ctx, name)
	if err != nil {
		return saved, err
	}
	if err := b.checkMayReplace(m, root, earlier); err != nil {
		return saved, err
	}
	if recorded := m.recordedInputs(); recorded != nil {
		options.Inputs = recorded.Encode(manager.byDigests(ctx))
	}
	if options.Scratch, err = scratch.File(manager.ScratchDir); err != nil {
		return saved, err
	}
	b.mu.Lock()
	if b.scratch = append(b.scratch, options.Scratch); len(b.failures) > 0 {
		options.Salt = start
	}
	b.mu.Unlock()
	options.Packs, options.Sources, options.Known = slices.Concat(options.Packs, earlier.Packs), manager.Blobs.BulkSource, m.known
	if len(options.Packs) > 0 {
		options.Since = m.since
		b.change(name, func(r *report) { r.reads(earlier) })
	}
	options.Hashes, m.hashing = m.stopHashing(), nil
	if saved, err = storedmount.Save(ctx, root, options); err != nil {
		return saved, err
	}
	m.known, m.since = saved.Known, start
	history := m.notes()
	saved.Name, saved.Used, saved.Targets, saved.Peers = name, m.lastUsed(), history.Targets, history.Peers
	for _, blob := range earlier.Blobs() { // an unchanged mount yields the same blobs, so they are not new
		delete(saved.New, blob.Digest)
	}
	return saved, m.checkExists(ctx)
}

// checkMayReplace protects a sound stored mount from a mount that could not start from it. Later builds on this daemon
// may replace it once their mount has grown as large.
func (b *Build) checkMayReplace(m *mount, root *storedmount.File, stored storedmount.Stored) error {
	unrestored := m.notes().Unrestored
	if unrestored.IsZero() || stored.Listing.Digest == "" {
		return nil
	}
	if _, size := root.Usage(); unrestored.After(b.Start) || size < stored.Size {
		return errors.New("it could not start from the stored mount, which is kept instead")
	}
	return m.changeNotes(func(n *notes) { n.Unrestored = time.Time{} })
}
