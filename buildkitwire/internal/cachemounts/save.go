package cachemounts

import (
	"cmp"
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

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// maxUnread is how long a file stays in a mount that may be trimmed, after a step last used it.
const maxUnread = 14 * day

// errNothingToSave means that the mount has been dropped, or that no step has used it yet.
var errNothingToSave = errors.New("it has no files")

// saveKey lets the exports of one build share their work.
type saveKey struct {
	mount               *mount
	earlier             digest.Digest
	maxSize, packSize   int64
	mayTrim, trimsCargo bool
}

func (m *mount) lastUsed() time.Time {
	if released := m.released.Load(); released != nil {
		return *released
	}
	return compat.LastUsed(m.record)
}

// mountsToSave returns the wanted mounts that the build's own steps have opened, one for each name. With
// sharing=private, several mounts can have the same name. The most recently used is then preferred. nameless has the IDs
// of the mounts that cannot travel.
func (b *Build) mountsToSave(ctx context.Context, isWanted func(id string) bool) (byName map[storedmount.Name]*mount, nameless []string) {
	byName = map[storedmount.Name]*mount{}
	for _, m := range b.openedMounts() {
		if m.id() == "" || !isWanted(m.id()) { // --no-cache takes the ID from a mount
			continue
		}
		name, err := m.nameIn(ctx, session.NewGroup(b.Session()))
		if err != nil {
			reportAsNotExported(ctx, name, err)
			nameless = append(nameless, m.id())
		} else if other := byName[name]; other == nil || m.lastUsed().After(other.lastUsed()) {
			byName[name] = m
		}
	}
	return byName, nameless
}

// checkAfterFailure returns an error if a step may have left the mount in the middle of a change.
func (b *Build) checkAfterFailure(ctx context.Context, m *mount) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second) // BuildKit does not wait for the steps that it kills
	defer cancel()
	if m.awaitUnused(ctx) != nil {
		return errors.New("a step is still using it")
	} else if killed := m.killed.Load(); killed != nil && killed.After(b.Start) {
		return errors.New("a step that had it was killed")
	}
	return nil
}

// saveRequest says how to store one mount.
type saveRequest struct {
	saveKey
	name storedmount.Name
	// imported is the mount's imported copy, or the zero value if no import has the mount.
	imported storedmount.Stored
	// origin is the listing of the copy that the mount was made from, if any.
	origin digest.Digest
	// refused lists the packs that the cache's server would not take.
	refused []digest.Digest
}

func newSaveRequest(m *mount, name storedmount.Name, imported storedmount.Stored, options *ExportOptions) saveRequest {
	key := saveKey{m, imported.Listing.Digest, options.maxSize, imported.PackSize, options.trim.match(name.ID), options.trimsCargo}
	if key.packSize < storedmount.MinPackSize || key.packSize > storedmount.DefaultPackSize {
		key.packSize = storedmount.DefaultPackSize
	}
	return saveRequest{saveKey: key, name: name, imported: imported, origin: m.notes().Origin}
}

func (b *Build) save(ctx context.Context, request saveRequest) (storedmount.Saved, error) {
	once, _ := b.saves.LoadOrStore(request.saveKey, sync.OnceValues(func() (storedmount.Saved, error) {
		b.saving.Lock()
		defer b.saving.Unlock()
		defer collectOften()()
		saved, err := b.saveInTurn(ctx, request)
		if errors.Is(err, storedmount.ErrTooLarge) {
			err = fmt.Errorf("%w of %s, so the next fresh builder starts it empty; see %s and %s",
				err, size(request.maxSize), maxSizeAttribute, trimAttribute)
		}
		return saved, err
	}))
	return once()
}

func (b *Build) saveInTurn(ctx context.Context, request saveRequest) (saved storedmount.Saved, err error) {
	m, earlier := request.mount, request.imported
	options := storedmount.SaveOptions{
		Sources: b.manager.Blobs.BulkSource, Reusable: earlier.Packs, PackSize: request.packSize,
		MaxSize: request.maxSize, Expiry: time.Now().Add(-maxUnread),
	}
	taken, history, err := b.snapshotToSave(ctx, request, &options)
	if err != nil {
		return saved, err
	}
	defer taken.close()
	if err := b.checkMayReplace(m, taken.Tree, earlier); err != nil {
		return saved, err
	}
	options.MayTrim = request.mayTrim || request.trimsCargo && taken.IsCargoTarget()
	b.mu.Lock()
	if len(b.failures) > 0 || len(options.Refused) > 0 {
		options.Salt = taken.start
	}
	b.mu.Unlock()
	options.Refused = slices.Concat(options.Refused, request.refused)
	b.change(request.name, func(r *report) { r.reads(earlier) })
	created := taken.CountCreated(slices.MaxFunc([]time.Time{b.Start, taken.extracted}, time.Time.Compare))
	if saved, err = b.pack(ctx, taken.Tree, options); err != nil {
		return saved, err
	}
	if err := cmp.Or(m.finishSave(ctx, taken, saved), m.checkExists(ctx)); err != nil {
		return saved, err
	}
	saved.Unfinished += taken.unfinished
	saved.NoteCreated(created, earlier)
	saved.Name, saved.Used, saved.Targets, saved.Peers = request.name, m.lastUsed(), history.Targets, history.Peers
	saved.Writers = history.Writers
	if request.packSize != storedmount.DefaultPackSize {
		saved.PackSize = request.packSize
	}
	for _, blob := range earlier.Blobs() { // an unchanged mount yields the same blobs, so they are not new
		delete(saved.New, blob.Digest)
	}
	return saved, nil
}

// snapshotToSave lists the mount, and fills in the options that must agree with that moment.
func (b *Build) snapshotToSave(ctx context.Context, request saveRequest, options *storedmount.SaveOptions) (
	taken *treeSnapshot, history notes, err error,
) {
	m := request.mount
	var served *lazyworker.CacheMount
	err = m.withLock(ctx, func() error {
		if s, isSet := stateOf(m.record); m.isNew.Load() || isSet && s.Lazy == nil {
			return errNothingToSave
		} else if err := m.loadSeed(ctx, []*Build{b}); err != nil {
			return err
		} else if m.seed != nil {
			served = m.seed.served
		}
		if recorded := m.recordedInputs(); recorded != nil {
			options.Inputs = recorded.Encode(b.manager.byDigests(ctx))
		}
		history, options.Known, options.Refused = m.notes(), m.known, m.damaged
		taken, err = m.beginSnapshot(ctx)
		return err
	})
	if err != nil {
		return nil, history, err
	}
	if served != nil {
		options.Reads = b.readsOf(ctx, request.name, taken.Packs, served.Since)
	} else if taken.Tree == nil {
		now, err := m.scanBesideSteps(ctx, request.name, taken)
		if err != nil {
			return nil, history, err
		} else if now.opens != taken.usage.opens { // the record does not have that step's inputs
			options.Inputs = nil
		}
	}
	return taken, history, nil
}

func (b *Build) readsOf(ctx context.Context, name storedmount.Name, packs []storedmount.Pack, since time.Time) storedmount.Reads {
	seen, err := b.manager.Lazy.Reads(ctx, storedmount.Stored{Packs: packs}.Layers())
	if err != nil {
		bklog.G(ctx).Warnf("cache mount %s keeps its old access profile: %v", name, err)
	}
	return storedmount.Reads{Seen: seen, Since: since.Unix()}
}

// finishSave returns an error if what happened to the mount meanwhile has made the result unsafe.
func (m *mount) finishSave(ctx context.Context, taken *treeSnapshot, saved storedmount.Saved) error {
	return m.withLock(ctx, func() error {
		switch now := m.usage(); {
		case now.isUndisturbed(taken.usage):
			m.known = cmp.Or(saved.Known, m.known)
		case now.resets != taken.usage.resets:
			return errors.New("it was emptied meanwhile")
		case m.manager.Lazy != nil && m.manager.Lazy.ReadFailureSince(taken.disturbedSince()) != nil:
			return errMayBeWrong
		case now.isExclusive && saved.Unfinished > 0:
			return errBeingChanged
		}
		return nil
	})
}

var errNoRoomToPack = errors.New("the disk has no room for a compressed copy of its new files")

// pack saves a tree to a scratch file, which lasts until the build ends. It gives up, and frees the file, before the file
// takes the room that the rest of the export and other builds need.
func (b *Build) pack(ctx context.Context, tree *storedmount.Tree, options storedmount.SaveOptions) (storedmount.Saved, error) {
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
	saved, err := storedmount.Save(ctx, tree, options)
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
func (b *Build) checkMayReplace(m *mount, tree *storedmount.Tree, stored storedmount.Stored) error {
	unrestored := m.notes().Unrestored
	if unrestored.IsZero() || stored.Listing.Digest == "" {
		return nil
	}
	if _, size := tree.Usage(); unrestored.After(b.Start) || size < stored.Size {
		return errors.New("it could not start from the stored mount, which is kept instead")
	}
	return m.changeNotes(func(n *notes) { n.Unrestored = time.Time{} })
}
