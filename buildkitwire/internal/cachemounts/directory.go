package cachemounts

// This file deals with the directory that BuildKit has created for a cache mount.

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/moby/buildkit/session"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// errHasSource is the error for a mount with from=. Stock resets such a mount whenever its source changes, and
// another daemon could not detect that change.
var errHasSource = errors.New("it starts from another stage or image")

// nameIn returns the name by which other daemons know the mount.
func (m *mount) nameIn(ctx context.Context, sessions session.Group) (name storedmount.Name, err error) {
	if known := m.name.Load(); known != nil {
		return *known, nil
	}
	id, parent := compat.CacheMountID(m.record)
	name.ID = id
	switch {
	case id == "":
		return name, errGone
	case m.manager.Snapshots.IdentityMapping() != nil:
		return name, errors.New("worker.oci.userRemapUnsupported is set")
	case parent != "":
		if name.Start, err = m.startOf(ctx, parent, sessions); err != nil {
			return name, err
		}
	}
	m.name.Store(&name)
	return name, nil
}

// startOf inspects the parent record that the mount starts from. If the mount has a uid, a gid or a mode, the parent
// holds exactly one empty directory.
func (m *mount) startOf(ctx context.Context, parent string, sessions session.Group) (start storedmount.Start, err error) {
	ref, err := m.manager.Records.Get(ctx, parent, nil)
	if err != nil {
		return start, err
	}
	defer compat.Release(ctx, ref)
	err = compat.WithMount(ctx, ref, sessions, func(root string) error {
		start, err = startIn(root)
		return err
	})
	return start, err
}

func startIn(root string) (start storedmount.Start, err error) {
	names, err := disk.FirstNames(root)
	if err != nil || len(names) != 1 {
		return start, errors.Join(errHasSource, err)
	}
	var stat unix.Stat_t
	only := filepath.Join(root, names[0])
	if inside, err := disk.FirstNames(only); err != nil || len(inside) > 0 || unix.Lstat(only, &stat) != nil {
		return start, errHasSource // also if it is no directory
	}
	return storedmount.Start{Directory: names[0], Mode: stat.Mode & 0o7777, UID: stat.Uid, GID: stat.Gid}, nil
}

// directory holds what steps have written.
type directory struct {
	path string
	// isUpper is set if the directory is the upper directory of an overlay even in stock.
	isUpper bool
}

func (m *mount) directory(ctx context.Context) (directory, error) {
	mountable, err := m.manager.Snapshots.Mounts(ctx, m.record.ID())
	if err != nil {
		return directory{}, err
	}
	mounts, release, err := mountable.Mount()
	if err != nil {
		return directory{}, err
	}
	if kind := mounts[0].Type; kind != "bind" && kind != "overlay" {
		err = fmt.Errorf("the snapshotter keeps it in %s", kind)
	}
	return directory{snapshot.UpperDir(mounts[0]), mounts[0].Type == "overlay"}, errors.Join(err, release())
}

// scan lists all that a step would find in the mount. It needs the mount's lock, and no step may have the mount.
func (m *mount) scan(ctx context.Context, name storedmount.Name) (*storedmount.Tree, error) {
	if m.seed == nil {
		return m.scanDirectory(ctx, name)
	} else if m.seed.overlaid == nil {
		return m.seed.files.Read(m.seed.Packs)
	}
	lower, err := m.seed.Tree(m.seed.overlaid)
	if err != nil {
		return nil, err
	}
	return storedmount.ScanUpper(ctx, string(m.seed.files), lazyworker.OverlayXattrPrefix(), lower)
}

// scanDirectory lists a mount that is not lazy.
func (m *mount) scanDirectory(ctx context.Context, name storedmount.Name) (*storedmount.Tree, error) {
	dir, err := m.directory(ctx)
	if err != nil {
		return nil, err
	} else if dir.isUpper {
		return storedmount.ScanUpper(ctx, dir.path, lazyworker.OverlayXattrPrefix(), name.Blank())
	}
	return storedmount.Scan(ctx, dir.path)
}

// discard removes the mount's files. The next step treats the mount as new, even after a restart.
func (m *mount) discard(ctx context.Context) error {
	m.dropSeed(ctx)
	m.known, m.ages = nil, ages{newest: noTime}
	m.inputs, m.areInputsSaved = &inputs.Record{}, false
	m.resets.Add(1)
	dir, err := m.directory(ctx)
	if err != nil {
		return err
	}
	if err := errors.Join(m.saveInputs(ctx), m.changeNotes(func(n *notes) { n.Writers = storedmount.Writers{} })); err != nil {
		return err
	}
	return errors.Join(m.saveState(state{}), disk.Empty(dir.path), storedmount.RemoveXattrs(dir.path),
		compat.ForgetSize(m.record))
}

// empty resets the mount to the contents that a new mount has in stock.
func (m *mount) empty(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	name, nameErr := m.nameIn(ctx, nil)
	if errors.Is(nameErr, errGone) { // the mount was pruned, so only steps that already hold it can see it
		nameErr = nil
	}
	dir, dirErr := m.directory(ctx)
	if err := errors.Join(nameErr, dirErr, m.discard(ctx)); err != nil {
		return err
	}
	if _, _, err := storedmount.Extract(ctx, name.Blank(), dir.path, nil); err != nil {
		return err
	}
	return m.clearState()
}
