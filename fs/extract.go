package fs

import (
	"archive/tar"
	"errors"
	"fmt"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

// extraction simulates containerd's archive.Apply on a tree, entry by entry.
type extraction struct {
	tree  *Tree
	layer *Layer
	host  host
	// upperOnly is set if Apply would see only the layer's own directory, and not the merged view of a mounted overlay.
	upperOnly bool
	// lenient makes the extraction build the most likely tree, instead of failing, when the exact result is uncertain.
	lenient bool

	emptied       map[*node]bool // directories whose opaque marker was seen
	globalHeaders map[place]bool // Apply treats the names of global headers as unpacked
	allowedLabels map[index.Xattr]bool
	directories   []listedDirectory
	implied       int // the number of directories that the tar implies but does not list
	linkLookups   int

	// opened caches directories by path, so that most entries skip the walk from the root. It holds no path
	// that goes through a symlink, and is cleared if one of its directories is removed.
	opened     map[string]*node // by path as the tar spells it, with a final slash
	spareNodes []node
}

type place struct {
	dir  *node
	name string
}

type listedDirectory struct {
	node  *node
	entry *index.Entry
	// throughLink is set if the entry's path goes through a symlink, and so may lead elsewhere by the end of the tar.
	throughLink bool
}

func extract(tree *Tree, layer *Layer, host host, lenient bool) error {
	x := extraction{
		tree: tree, layer: layer, host: host, lenient: lenient,
		// As root, containerd bypasses overlayfs and writes directly into the upper directory.
		upperOnly: tree.parent != nil && !host.rootless,
		emptied:   map[*node]bool{}, globalHeaders: map[place]bool{},
		allowedLabels: map[index.Xattr]bool{}, opened: map[string]*node{},
	}
	refusal := func(entry *index.Entry, err error) error {
		return fmt.Errorf("layer %s: %w: %.200q: %w", layer.name, index.ErrUnsupported, entry.Name, err)
	}
	for i := range layer.entries {
		if err := x.apply(&layer.entries[i]); err != nil {
			return refusal(&layer.entries[i], err)
		}
	}
	for _, listed := range x.directories {
		if err := x.setTimes(listed); err != nil {
			return refusal(listed.entry, err)
		}
	}
	return nil
}

// setTimes simulates Apply's last pass, which looks up each listed directory again to set its times.
func (x *extraction) setTimes(listed listedDirectory) error {
	if listed.throughLink && !x.lenient {
		r := x.resolver()
		names, err := r.resolve(path.Clean(listed.entry.Name))
		if err != nil {
			return err
		}
		if r.at(names) != listed.node {
			return errUndoesItself
		}
	}
	listed.node.modTime, listed.node.accessTime = listed.entry.ModTime, listed.entry.AccessTime
	return nil
}

func (x *extraction) apply(entry *index.Entry) error {
	if x.host.rootless && (entry.Type == tar.TypeChar || entry.Type == tar.TypeBlock) {
		return nil
	}
	parent, name, throughLink, err := x.locate(entry.Name)
	if err != nil || name == "" { // the root's own entry is skipped
		return err
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		return x.applyWhiteout(parent, hidden)
	}

	n, err := x.create(parent, name, entry)
	if err != nil || n == nil {
		return err
	}
	parent.dir.children[name] = child{node: n, unpackedBy: x.layer}
	if n.dir != nil {
		n.dir.changedBy = x.layer
		x.directories = append(x.directories, listedDirectory{n, entry, throughLink})
		if parent.dir.depth < maxDepth && !throughLink { // deeper entries must take the walk, which rejects them
			x.opened[strings.TrimSuffix(entry.Name, "/")+"/"] = n
		}
	}
	return x.setAttributes(n, entry)
}

// locate returns the directory that an entry goes into, and the entry's name in that directory.
func (x *extraction) locate(entryName string) (parent *node, name string, throughLink bool, err error) {
	parentPath, name := path.Split(strings.TrimSuffix(entryName, "/"))
	if name == "" || name == "." || name == ".." {
		if insideRoot(entryName) == "" {
			return nil, "", false, nil
		}
		parentPath, name = path.Split(path.Clean(entryName))
	}
	parent = x.opened[parentPath]
	if parent == nil {
		cleanParent, _ := path.Split(path.Clean(entryName))
		var names []string
		names, throughLink, err = x.resolveDirectory(cleanParent)
		if err == nil {
			parent, err = x.openDirectory(names)
		}
		if err != nil {
			return nil, "", false, err
		}
		if !throughLink {
			x.opened[parentPath] = parent
		}
	}
	return parent, name, throughLink, checkName(name)
}

// newNode allocates nodes in bulk for speed, because a step waits while its trees are built.
func (x *extraction) newNode() *node {
	if len(x.spareNodes) == 0 {
		x.spareNodes = make([]node, min(len(x.layer.entries), 256))
	}
	n := &x.spareNodes[0]
	x.spareNodes = x.spareNodes[1:]
	return n
}

// create removes any existing file of that name, and returns the node for the entry. It returns nil for an
// entry that creates no file.
func (x *extraction) create(parent *node, name string, entry *index.Entry) (*node, error) {
	existing := x.visible(parent, name)
	if existing != nil && existing.dir != nil && entry.Type == tar.TypeDir {
		return x.copyUp(parent, name, existing), nil
	}
	if existing != nil {
		if err := x.remove(parent, name); err != nil {
			return nil, err
		}
	}
	if entry.Type == tar.TypeXGlobalHeader { // Apply skips it only after making its parents and removing its name
		x.globalHeaders[place{parent, name}] = true
		return nil, nil
	}
	parent.modTime = x.tree.created

	switch entry.Type {
	case tar.TypeDir:
		return x.makeDirectory(parent, name), nil
	case tar.TypeLink:
		return x.linkTarget(entry.LinkName)
	}
	n := x.newNode()
	switch entry.Type {
	case tar.TypeReg:
		n.mode, n.content = unix.S_IFREG, content{x.layer, entry}
	case tar.TypeSymlink:
		if entry.LinkName == "" || strings.ContainsRune(entry.LinkName, 0) {
			return nil, errors.New("its link target is not valid")
		}
		n.mode, n.target = unix.S_IFLNK|0o777, entry.LinkName
	case tar.TypeFifo:
		n.mode = unix.S_IFIFO
	case tar.TypeChar, tar.TypeBlock:
		const maxMajor, maxMinor = 1<<12 - 1, 1<<20 - 1
		n.mode, n.device = unix.S_IFBLK, uint32(unix.Mkdev(entry.DevMajor, entry.DevMinor))
		if entry.Type == tar.TypeChar {
			n.mode = unix.S_IFCHR
		}
		if !x.lenient && (entry.DevMajor > maxMajor || entry.DevMinor > maxMinor || n.isWhiteout()) {
			return nil, fmt.Errorf("device %d:%d cannot be shown", entry.DevMajor, entry.DevMinor)
		}
	}
	n.inheritACLs(parent)
	return n, nil
}

// visible returns the node that Apply's lstat would find.
func (x *extraction) visible(dir *node, name string) *node {
	if x.upperOnly {
		return ownChild(dir, name)
	}
	return lookup(dir, name)
}

// copyUp returns this tree's own node for n, the node visible under name. It copies n if n belongs to a lower tree.
func (x *extraction) copyUp(parent *node, name string, n *node) *node {
	if parent.dir.children[name].node == n {
		return n
	}
	own := n.copyInto(parent)
	if n.dir != nil {
		own.dir.lower = n
	}
	own.removeXattrs(x.host.isOverlays)
	parent.dir.children[name] = child{node: own}
	return own
}

func (x *extraction) makeDirectory(parent *node, name string) *node {
	n := newDirectory(parent, x.tree.impliedDirectory())
	n.inheritACLs(parent)
	if parent.mode&unix.S_ISGID != 0 {
		n.gid = parent.gid
	}
	// overlayfs makes a directory opaque if the directory replaces a whiteout.
	_, overWhiteout := parent.dir.children[name]
	n.dir.opaque = overWhiteout && x.tree.parent != nil
	parent.modTime = x.tree.created
	parent.dir.children[name] = child{node: n}
	return n
}

// insideRoot cleans a name so that it cannot leave the root, and drops the
// leading slash. The root itself is "".
func insideRoot(name string) string { return path.Clean("/" + name)[1:] }

func checkName(name string) error {
	if len(name) > unix.NAME_MAX || strings.ContainsRune(name, 0) {
		return errors.New("a part of its name is too long or holds a NUL")
	}
	return nil
}
