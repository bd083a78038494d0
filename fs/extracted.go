package fs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/continuity/sysx"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// Extracted returns the tree of an overlayfs directory that is already on disk and will not change. The tree is
// for [Stack] to build on and for [Tree.Select], and must not be mounted. Each directory is read only when it is needed.
func Extracted(parent *Tree, dir string) (*Tree, error) {
	host, err := currentHost()
	if err != nil {
		return nil, err
	}
	tree := newTree(parent)
	tree.disk = &diskTree{dir: dir, host: host, isBase: parent == nil}
	tree.disk.layer = &Layer{name: dir, files: tree.disk}
	tree.disk.listLater(tree.root, "")
	return tree, nil
}

// diskTree reads an extracted layer.
type diskTree struct {
	dir    string
	host   host
	isBase bool
	layer  *Layer

	mu  sync.Mutex
	err error // the first failure, after which the tree is incomplete
}

// diskError returns the error, if any, from reading an extracted layer at or below this tree.
func (t *Tree) diskError() error {
	for ; t != nil; t = t.parent {
		if t.disk != nil {
			t.disk.mu.Lock()
			err := t.disk.err
			t.disk.mu.Unlock()
			if err != nil {
				return fmt.Errorf("%w: an extracted layer below it: %w", index.ErrUnsupported, err)
			}
		}
	}
	return nil
}

func (d *diskTree) listLater(dir *node, path string) {
	dir.dir.list = sync.OnceFunc(func() {
		if err := d.list(dir, path); err != nil {
			d.mu.Lock()
			defer d.mu.Unlock()
			if d.err == nil {
				d.err = err
			}
		}
	})
}

func (d *diskTree) list(dir *node, path string) error {
	entries, err := os.ReadDir(filepath.Join(d.dir, path))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := filepath.Join(path, entry.Name())
		n, opaque, err := d.stat(name)
		if err != nil {
			return fmt.Errorf("%.200q: %w", name, err)
		}
		if n.is(unix.S_IFDIR) {
			n = newDirectory(dir, n.attributes)
			if !opaque {
				n.dir.lower = lookupDirectory(dir.dir.lower, entry.Name())
			}
			d.listLater(n, name)
		}
		n.id = 1 // the kernel sees every file on disk
		dir.dir.children[entry.Name()] = child{node: n}
	}
	return nil
}

func (d *diskTree) stat(name string) (n *node, opaque bool, err error) {
	path := filepath.Join(d.dir, name)
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return nil, false, err
	}
	n = &node{device: uint32(stat.Rdev), links: uint32(stat.Nlink), attributes: attributes{
		mode: stat.Mode, uid: stat.Uid, gid: stat.Gid, modTime: stat.Mtim.Nano(), accessTime: stat.Atim.Nano(),
	}}
	switch {
	case n.is(unix.S_IFREG):
		n.content = content{d.layer, &index.Entry{Name: name, Size: stat.Size}}
	case n.is(unix.S_IFLNK):
		if n.target, err = os.Readlink(path); err != nil {
			return nil, false, err
		}
	}
	names, err := sysx.LListxattr(path)
	if err != nil && !errors.Is(err, unix.ENOTSUP) {
		return nil, false, err
	}
	for _, name := range names {
		value, err := sysx.LGetxattr(path, name)
		if err != nil {
			return nil, false, err
		}
		xattr := index.Xattr{Name: name, Value: string(value)}
		if d.host.changesLookups(xattr, d.isBase) {
			return nil, false, fmt.Errorf("it has the extended attribute %.200q", name)
		}
		opaque = opaque || xattr == index.Xattr{Name: d.host.opaqueXattr(), Value: "y"}
		n.setXattr(xattr)
	}
	return n, opaque, nil
}

// fill reads a file from disk, which is needed when a layer above has a hard link to the file.
func (d *diskTree) fill(dest []byte, entry *index.Entry, fileOffset int64, _ bool) error {
	file, err := os.OpenFile(filepath.Join(d.dir, entry.Name), os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.ReadAt(dest, fileOffset)
	return err
}

func (*diskTree) Close() error { return nil }
