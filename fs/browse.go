package fs

import (
	"fmt"
	"io"
	"path"
	"time"

	"golang.org/x/sys/unix"
)

// File holds what stat reports for a name in a tree.
type File struct {
	Name string
	// Mode has the type and permission bits of stat(2).
	Mode     uint32
	UID, GID uint32
	Size     int64 // of a regular file
	ModTime  time.Time
	Target   string // of a symlink
}

// List returns the sorted files of the directory name. If name is not a directory, List returns that one file.
// Paths are resolved as in a container whose root is this tree stacked on its parents.
func (t *Tree) List(name string) ([]File, error) {
	n := t.find(name)
	if n == nil || n.dir == nil {
		dir, base := path.Split(name)
		if parent := t.find(dir); parent != nil && parent.dir != nil && lookup(parent, base) != nil {
			return []File{lookup(parent, base).describe(base)}, nil
		}
		return nil, fmt.Errorf("%q: %w", name, unix.ENOENT)
	}
	var files []File
	for _, child := range mergedNames(n) {
		files = append(files, lookup(n, child).describe(child))
	}
	return files, nil
}

func (n *node) describe(name string) File {
	file := File{Name: name, Mode: n.mode, UID: n.uid, GID: n.gid, ModTime: time.Unix(0, n.modTime), Target: n.target}
	if n.is(unix.S_IFREG) {
		file.Size = n.content.entry.Size
	}
	return file
}

// Open returns a regular file's content. Reading the content fetches no chunks of other files.
func (t *Tree) Open(name string) (*io.SectionReader, error) {
	switch n := t.find(name); {
	case n == nil:
		return nil, fmt.Errorf("%q: %w", name, unix.ENOENT)
	case n.dir != nil:
		return nil, fmt.Errorf("%q: %w", name, unix.EISDIR)
	case !n.is(unix.S_IFREG):
		return nil, fmt.Errorf("%q is not a regular file", name)
	default:
		if chunks := n.content.layer.Chunks(); chunks != nil {
			for i := n.content.entry.FirstChunk; i < n.content.entry.EndChunk; i++ {
				chunks.Expect(int(i))
			}
		}
		return io.NewSectionReader(n.content, 0, n.content.entry.Size), nil
	}
}

// ReadAt must only be used through a SectionReader, which never reads past the end of the file.
func (c content) ReadAt(dest []byte, fileOffset int64) (int, error) {
	return c.readAt(dest, fileOffset, false)
}

// find resolves a path in the merged view, following symlinks.
func (t *Tree) find(name string) *node {
	names, ok := resolveInContainer(t.root, name, lookup)
	if !ok {
		return nil
	}
	return (&resolver{root: t.root, child: lookup}).at(names)
}
