package cachemounts

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/disk"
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
func (b *Build) save(ctx context.Context, m *mount, name storedmount.Name, earlier storedmount.Stored, options *ExportOptions) (
	storedmount.Saved, error,
) {
	key := saveKey{m, earlier.Listing.Digest, options.maxSize, options.trim.match(name.ID)}
	once, _ := b.saves.LoadOrStore(key, sync.OnceValues(func() (storedmount.Saved, error) {
		if err := m.awaitSteps(ctx, name); err != nil {
			return storedmount.Saved{}, err
		}
		defer m.unlock()
		b.saving.Lock()
		defer b.saving.Unlock()
		saved, err := b.saveInTurn(ctx, key, name, earlier)
		if errors.Is(err, storedmount.ErrTooLarge) {
			err = fmt.Errorf("%w of %s, so the next fresh builder starts it empty; see %s and %s",
				err, size(key.maxSize), maxSizeAttribute, trimAttribute)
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
	tooLong := fmt.Errorf("another build has been using it for %v", maxWaitForSteps)
	ctx, cancel := context.WithTimeoutCause(ctx, maxWaitForSteps, tooLong)
	defer cancel()
	return m.lockUnused(ctx)
}

func (b *Build) saveInTurn(ctx context.Context, key saveKey, name storedmount.Name, earlier storedmount.Stored) (
	saved storedmount.Saved, err error,
) {
	m, manager := key.mount, b.manager
	options := storedmount.SaveOptions{MaxSize: key.maxSize, MayTrim: key.mayTrim, Sources: manager.Blobs.BulkSource}
	if s, isSet := stateOf(m.record); m.isNew.Load() || isSet && s.Below == nil {
		return saved, errNothingToSave
	} else if isSet {
		if err := m.loadSeed(ctx, s, []*Build{b}); err != nil {
			return saved, err
		}
		options.Packs, options.RecordedAt = m.seed.Packs, b.Start
		options.Recorded, err = manager.Lazy.Reads(ctx, m.seed.Layers())
		if err != nil {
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
	b.mu.Lock()
	if len(b.failures) > 0 {
		options.Salt = start
	}
	b.mu.Unlock()
	options.Packs, options.Known = slices.Concat(options.Packs, earlier.Packs), m.known
	if len(options.Packs) > 0 {
		options.Since = m.since
		b.change(name, func(r *report) { r.reads(earlier) })
	}
	options.Hashes, m.hashing = m.stopHashing(), nil
	saved, err = b.pack(ctx, root, options)
	if err != nil {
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

var errNoRoomToPack = errors.New("the disk has no room for a compressed copy of its new files")

// pack saves a tree to a scratch file, which lasts until the build ends. It gives up, and frees the file, before the file
// takes the room that the rest of the export and other builds need.
func (b *Build) pack(ctx context.Context, root *storedmount.File, options storedmount.SaveOptions) (storedmount.Saved, error) {
	file, err := scratch.File(b.manager.ScratchDir)
	if err != nil {
		return storedmount.Saved{}, err
	}
	options.Scratch = file
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	b.Go(func(context.Context) {
		for ctx.Err() == nil {
			if fillsDisk(file, b.manager.ScratchDir) {
				stop(errNoRoomToPack)
			}
			time.Sleep(5 * time.Millisecond)
		}
	})
	saved, err := storedmount.Save(ctx, root, options)
	if errors.Is(err, syscall.ENOSPC) || errors.Is(context.Cause(ctx), errNoRoomToPack) {
		err = errNoRoomToPack
	}
	if err != nil {
		return saved, errors.Join(err, file.Close())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.scratch = append(b.scratch, file)
	return saved, nil
}

// fillsDisk reports whether a file has grown into the last tenth of the disk, or its last 512 MiB if that is less. A file
// that is smaller than what is left does no harm even there.
func fillsDisk(file *os.File, dir string) bool {
	info, err := file.Stat()
	space, spaceErr := disk.GetDiskStat(dir)
	return err == nil && spaceErr == nil && space.Available < min(space.Total/10, 512<<20, info.Size())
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
