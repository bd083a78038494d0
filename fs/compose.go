package fs

import (
	"archive/tar"
	"errors"
	"fmt"
	"iter"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// Content identifies a regular file of a lazy layer by its position in the index.
type Content struct {
	Layer *Layer
	Entry int
}

// Compose returns a tree whose files take their contents from any number of lazy layers. Entries are used
// literally, so no name is treated as a whiteout. Names must be clean paths, and parents must come before their
// children, starting with ".". Each non-empty regular file must come with its Content. Devices are rejected.
func Compose(entries iter.Seq2[index.Entry, Content]) (*Tree, error) {
	host, err := currentHost()
	if err != nil {
		return nil, err
	}
	c := composition{tree: newTree(nil), nodes: map[string]*node{}}
	for entry, content := range entries {
		if !host.canOwn(entry.UID, entry.GID) {
			return nil, fmt.Errorf("%.200q: its owner %d:%d is outside the user namespace", entry.Name, entry.UID, entry.GID)
		} else if err := c.add(entry, content); err != nil {
			return nil, fmt.Errorf("%.200q: %w", entry.Name, err)
		}
	}
	c.tree.isComposed = true
	c.tree.finish("")
	return c.tree, nil
}

type composition struct {
	tree  *Tree
	nodes map[string]*node // by path
}

// emptyFile is the content of every empty file. It belongs to no layer's index.
var emptyFile = content{&Layer{}, &index.Entry{}}

func (c *composition) add(entry index.Entry, stored Content) error {
	n := &node{attributes: attributes{entry.Mode, entry.UID, entry.GID, entry.ModTime, entry.AccessTime, entry.Xattrs}}
	if entry.Name == "." {
		n.mode |= unix.S_IFDIR
		c.tree.root.attributes, c.nodes["."] = n.attributes, c.tree.root
		return nil
	}
	parent, name := c.nodes[path.Dir(entry.Name)], path.Base(entry.Name)
	if parent == nil || parent.dir == nil {
		return errors.New("its parent is no directory")
	}
	switch entry.Type {
	case tar.TypeDir:
		n.mode |= unix.S_IFDIR
		n = newDirectory(parent, n.attributes)
	case tar.TypeSymlink:
		n.mode, n.target = unix.S_IFLNK|0o777, entry.LinkName
	case tar.TypeFifo:
		n.mode |= unix.S_IFIFO
	case tar.TypeLink:
		n = c.nodes[entry.LinkName]
		if n == nil || n.dir != nil {
			return errors.New("it links to no file")
		}
	case tar.TypeReg:
		n.mode, n.content = n.mode|unix.S_IFREG, emptyFile
		if entry.Size == 0 {
			break
		}
		l, i := stored.Layer, stored.Entry
		if i >= len(l.entries) || l.entries[i].Type != tar.TypeReg || l.entries[i].Size != entry.Size {
			return fmt.Errorf("it is %w: layer %s lacks it, or has it in another size", index.ErrCorrupt, l.name)
		}
		n.content = content{l, &l.entries[i]}
		if !slices.Contains(c.tree.layers, l) {
			c.tree.layers = append(c.tree.layers, l)
		}
	default:
		return errors.New("its type cannot be shown")
	}
	parent.dir.children[name], c.nodes[entry.Name] = child{node: n}, n
	return nil
}
