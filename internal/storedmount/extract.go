package storedmount

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
)

// Damage describes the files that were lost because their packs are corrupt or missing.
type Damage struct {
	Files int
	// Causes has one failure for each damaged pack.
	Causes map[digest.Digest]error

	mu      sync.Mutex
	damaged map[*writable.Inode]bool
}

// Cause returns one of the causes, or nil.
func (d *Damage) Cause() error {
	for _, cause := range d.Causes {
		return cause
	}
	return nil
}

// read is readLive, but notes what is damaged instead of passing it to each.
func (d *Damage) read(ctx context.Context, p *openPack, live []liveExtent, each func(liveExtent, []byte) error) error {
	var damaged []*writable.Inode
	cause, err := p.readLive(ctx, live, func(e liveExtent, data []byte) error {
		if data == nil {
			damaged = append(damaged, e.file)
			return nil
		}
		return each(e, data)
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, f := range damaged {
		d.damaged[f], d.Causes[p.Digest] = true, cause
	}
	return err
}

func newDamage() *Damage {
	return &Damage{Causes: map[digest.Digest]error{}, damaged: map[*writable.Inode]bool{}}
}

// Extract writes a tree into dir, which must be empty. It modifies the tree. A damaged file is left out, together with
// the rest of its unit. If nothing with content is left, Extract fails instead.
func Extract(ctx context.Context, t *Tree, dir string, sources Sources) (*Known, *Damage, error) {
	packs, err := t.openPacks(ctx, sources)
	if err != nil {
		return nil, nil, err
	}
	x := extraction{t, dir, map[*writable.Inode]string{}, newDamage()}
	if err := x.createDirectories(ctx); err != nil {
		return nil, nil, err
	}
	t.findLive(packs)
	if err := x.writeStored(ctx, packs); err != nil {
		return nil, nil, err
	}
	if err := x.removeDamaged(); err != nil {
		return nil, nil, err
	}
	known, err := x.finish(ctx)
	return known, x.damage, err
}

type extraction struct {
	tree *Tree
	dir  string
	// paths has the first name of each file.
	paths  map[*writable.Inode]string
	damage *Damage
}

func (x extraction) onDisk(path string) string { return filepath.Join(x.dir, path) }

func (x extraction) createDirectories(ctx context.Context) error {
	for path, f := range x.tree.Root.Files() {
		x.paths[f] = path
		if f.IsDir() && f != x.tree.Root {
			if err := errors.Join(context.Cause(ctx), os.Mkdir(x.onDisk(path), 0o700)); err != nil {
				return err
			}
		}
	}
	return nil
}

// writeStored reads the packs in parts, so that one large pack also uses all cores.
func (x extraction) writeStored(ctx context.Context, packs []*openPack) error {
	const partWeight = 16 << 20
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(2*runtime.GOMAXPROCS(0), 8))
	for _, p := range packs {
		for live := p.live; len(live) > 0; {
			count := 0
			for weight := int64(0); count < len(live) && weight < partWeight; count++ {
				weight += live[count].Size + chunkOverhead
			}
			part := live[:count]
			live = live[count:]
			group.Go(func() error {
				return x.damage.read(ctx, p, part, func(e liveExtent, data []byte) error {
					return errors.Join(context.Cause(ctx), writeAt(x.onDisk(x.paths[e.file]), e.Offset, data))
				})
			})
		}
	}
	return group.Wait()
}

func writeAt(path string, offset int64, data []byte) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &os.PathError{Op: "create", Path: path, Err: err}
	}
	file := os.NewFile(uintptr(fd), path)
	_, err = file.WriteAt(data, offset)
	return errors.Join(err, file.Close())
}

// removeDamaged takes the damaged units out of the tree and off the disk. A hard link may survive under another name.
func (x extraction) removeDamaged() (err error) {
	if len(x.damage.damaged) == 0 {
		return nil
	}
	x.damage.Files = x.tree.removeUnitsOf(x.damage.damaged)
	if _, size := x.tree.Usage(); size == 0 {
		return x.damage.Cause()
	}
	kept := map[string]bool{}
	for path, f := range x.tree.Root.Files() {
		kept[path] = true
		if first := x.paths[f]; first != path && slices.ContainsFunc(f.Extents, isStored) {
			err = errors.Join(err, os.Rename(x.onDisk(first), x.onDisk(path)))
		}
		x.paths[f] = path
	}
	for _, path := range x.paths {
		if !kept[path] {
			err = errors.Join(err, os.RemoveAll(x.onDisk(path)))
		}
	}
	return err
}

// finish creates the files that need nothing from a pack, makes the hard links, and sets all attributes.
func (x extraction) finish(ctx context.Context) (*Known, error) {
	var all []*writable.Inode
	buffer := make([]byte, index.ChunkSize)
	for path, f := range x.tree.Root.All() {
		var err error
		if first := x.paths[f]; first != path {
			err = os.Link(x.onDisk(first), x.onDisk(path))
		} else {
			all, err = append(all, f), x.create(path, f, buffer)
		}
		if err := errors.Join(context.Cause(ctx), err); err != nil {
			return nil, err
		}
	}
	known := newKnown(x.tree.Packs)
	for _, f := range slices.Backward(all) {
		path := x.onDisk(x.paths[f])
		if err := errors.Join(context.Cause(ctx), setAttributes(path, f)); err != nil {
			return nil, err
		}
		var stat unix.Stat_t
		if len(f.Extents) > 0 && unix.Lstat(path, &stat) == nil {
			known.add(stampOnDisk(&stat), f)
		}
	}
	return known, nil
}

func (x extraction) create(name string, f *writable.Inode, buffer []byte) (err error) {
	path := x.onDisk(name)
	switch {
	case f.IsDir():
	case f.Type() == unix.S_IFLNK:
		err = os.Symlink(f.Target, path)
	case len(f.Extents) == 0:
		err = os.NewSyscallError("mknod", unix.Mknod(path, f.Type()|0o600, int(f.Device)))
	case slices.ContainsFunc(f.Extents, isLocal):
		err = x.tree.readLocal(name, f, buffer, func(offset int64, piece []byte) error { return writeAt(path, offset, piece) })
	}
	if err == nil && f.Size > SizeOf(f) {
		err = os.Truncate(path, f.Size)
	}
	return err
}

// setAttributes gives path the owner, the mode, the extended attributes and the times of f.
func setAttributes(path string, f *writable.Inode) error {
	err := unix.Lchown(path, int(f.UID), int(f.GID))
	for i := 0; err == nil && i < len(f.Xattrs); i++ {
		err = unix.Lsetxattr(path, f.Xattrs[i].Name, []byte(f.Xattrs[i].Value), 0)
	}
	if err == nil && f.Type() != unix.S_IFLNK {
		err = unix.Chmod(path, f.Mode&0o7777)
	}
	if err == nil {
		err = setTimes(path, f)
	}
	if err != nil {
		return &os.PathError{Op: "setting the attributes of", Path: path, Err: err}
	}
	return nil
}

func setTimes(path string, f *writable.Inode) error {
	accessed, accessedErr := unix.TimeToTimespec(time.Unix(f.Accessed.Seconds, int64(f.Accessed.Nanos)))
	modified, modifiedErr := unix.TimeToTimespec(time.Unix(f.Modified.Seconds, int64(f.Modified.Nanos)))
	if err := cmp.Or(accessedErr, modifiedErr); err != nil {
		return err
	}
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{accessed, modified}, unix.AT_SYMLINK_NOFOLLOW)
}
