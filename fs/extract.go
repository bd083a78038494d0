package fs

import (
	"archive/tar"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/lazylayer/lazylayer/index"
	"golang.org/x/sys/unix"
)

// extraction replays containerd's archive.Apply on a tree, entry by entry.
type extraction struct {
	tree  *Tree
	layer *Layer
	host  host
	// upperOnly is set where Apply sees the layer's own directory, and not the
	// merged view that a mounted overlay gives.
	upperOnly bool
	// lenient gives the likeliest tree where the exact one is in doubt.
	lenient bool

	emptied       map[*node]bool // directories whose opaque marker was seen
	globalHeaders map[place]bool // Apply counts their names as unpacked
	allowedLabels map[index.Xattr]bool
	directories   []listedDirectory
	implied       int // directories
	linkLookups   int

	// opened spares most entries the walk from the root. It has no path through
	// a symlink, and is cleared if one of its directories is removed.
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
	// throughLink is set if its name may lead elsewhere by the end of the tar.
	throughLink bool
}

func extract(tree *Tree, layer *Layer, host host, lenient bool) error {
	x := extraction{
		tree: tree, layer: layer, host: host, lenient: lenient,
		// As root, containerd writes into the upper directory behind overlayfs's back.
		upperOnly: tree.parent != nil && !host.rootless,
		emptied:   map[*node]bool{}, globalHeaders: map[place]bool{}, allowedLabels: map[index.Xattr]bool{}, opened: map[string]*node{},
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

// setTimes is Apply's last pass, which looks each listed directory up again.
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
		if parent.dir.depth < maxDepth && !throughLink { // what is in a deeper one takes the walk, which refuses it
			x.opened[strings.TrimSuffix(entry.Name, "/")+"/"] = n
		}
	}
	return x.setAttributes(n, entry)
}

// locate returns the directory that an entry goes into, and its name there.
func (x *extraction) locate(entryName string) (parent *node, name string, throughLink bool, err error) {
	parentPath, name := path.Split(strings.TrimSuffix(entryName, "/"))
	if name == "" || name == "." || name == ".." {
		if insideRoot(entryName) == "" {
			return nil, "", false, nil
		}
		parentPath, name = path.Split(path.Clean(entryName))
	}
	if parent = x.opened[parentPath]; parent == nil {
		cleanParent, _ := path.Split(path.Clean(entryName))
		var names []string
		if names, throughLink, err = x.resolveDirectory(cleanParent); err == nil {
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

// newNode allocates in bulk: trees are built while a step waits to start.
func (x *extraction) newNode() *node {
	if len(x.spareNodes) == 0 {
		x.spareNodes = make([]node, min(len(x.layer.entries), 256))
	}
	n := &x.spareNodes[0]
	x.spareNodes = x.spareNodes[1:]
	return n
}

// create returns the node for an entry, having removed what stood in its place.
// It returns nil for an entry that leaves nothing.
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
	if entry.Type == tar.TypeXGlobalHeader { // Apply ignores it only now, with its parents made and its name cleared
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

// visible is the node that Apply's lstat would find.
func (x *extraction) visible(dir *node, name string) *node {
	if x.upperOnly {
		return ownChild(dir, name)
	}
	return lookup(dir, name)
}

// copyUp returns this tree's own node for n, the visible node of that name.
func (x *extraction) copyUp(parent *node, name string, n *node) *node {
	if parent.dir.children[name].node == n {
		return n
	}
	own := &node{attributes: n.attributes, device: n.device, target: n.target, content: n.content}
	if n.dir != nil {
		own = newDirectory(parent, name, n.attributes)
		own.dir.lower = n
	}
	own.removeXattrs(x.host.isOverlays)
	parent.dir.children[name] = child{node: own}
	return own
}

func (x *extraction) makeDirectory(parent *node, name string) *node {
	n := newDirectory(parent, name, x.tree.impliedDirectory())
	n.inheritACLs(parent)
	if parent.mode&unix.S_ISGID != 0 {
		n.gid = parent.gid
	}
	// Through an overlay, a directory that takes a whiteout's place is opaque.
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
