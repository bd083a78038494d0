package writable

// This file tracks the files that the kernel knows.

import (
	"math"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const forever = 10 * 365 * 24 * time.Hour

// node is the state of a file while the kernel knows it.
type node struct {
	*Inode
	id, lookups uint64

	writers int
	// isBeingWritten is set from a write until the last writer has closed the file.
	isBeingWritten bool
	// hasChosenTime is set if the modification time was set since the file was last opened for writing.
	hasChosenTime bool
	// hasLostCapability is set from the removal of a file capability until the next change of attributes.
	hasLostCapability bool

	// A directory's Children are in the order of their cookies. A removed entry has no Inode.
	parent     *Inode
	positions  map[string]int // in Children
	lastCookie uint64
}

// dotsCookie is the cookie of "..", which follows ".".
const dotsCookie = 2

func byName(a, b Entry) int { return strings.Compare(a.Name, b.Name) }

// remember counts one more reference of the kernel's to a file in the directory parent.
func (p *protocol) remember(f, parent *Inode) *node {
	if f.node == nil {
		p.lastID++
		f.node = &node{Inode: f, id: p.lastID, parent: parent, lastCookie: dotsCookie}
		p.nodes[p.lastID] = f.node
		for i := range f.Children {
			f.node.lastCookie++
			f.Children[i].cookie = f.node.lastCookie
		}
	}
	f.node.lookups++
	return f.node
}

func (p *protocol) Forget(id, lookups uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := p.nodes[id]
	n.lookups -= lookups
	if n.lookups > 0 || n.Inode == p.root {
		return
	}
	delete(p.nodes, id)
	n.node = nil
	n.compact()
	if n.Links == 0 {
		p.local.release(n.punch(0, math.MaxInt64))
	}
}

// lock locks the filesystem, and returns the node that a request is for.
func (p *protocol) lock(in *fuse.InHeader) *node {
	p.mu.Lock()
	return p.nodes[in.NodeId]
}

// child returns nil if the directory has no such name.
func (n *node) child(name string) *Inode {
	if n.positions == nil {
		n.positions = make(map[string]int, len(n.Children))
		for i, child := range n.Children {
			n.positions[child.Name] = i
		}
	}
	if i, ok := n.positions[name]; ok {
		return n.Children[i].Inode
	}
	return nil
}

// set makes a name refer to f, or removes it if f is nil. It leaves the link counts of the files alone.
func (n *node) set(name string, f *Inode, now Time) {
	old := n.child(name)
	if old == nil {
		n.lastCookie++
		n.positions[name] = len(n.Children)
		n.Children = append(n.Children, Entry{name, f, n.lastCookie})
	} else {
		n.Children[n.positions[name]].Inode = f
	}
	if old != nil && old.IsDir() {
		n.Links--
	}
	if f == nil {
		delete(n.positions, name)
		if len(n.positions) < len(n.Children)/2 {
			n.compact()
		}
	} else if f.IsDir() {
		n.Links++
	}
	n.modify(now)
}

func (n *node) compact() {
	n.Children = slices.DeleteFunc(n.Children, func(e Entry) bool { return e.Inode == nil })
	n.positions = nil
}

func (f *Inode) isEmpty() bool {
	return !slices.ContainsFunc(f.Children, func(e Entry) bool { return e.Inode != nil })
}

// fillEntry tells the kernel of a file in dir. f is nil for a missing name, and the kernel caches that too.
func (p *protocol) fillEntry(out *fuse.EntryOut, f *Inode, dir *node) {
	out.SetEntryTimeout(forever)
	if f != nil {
		out.NodeId, out.Generation = p.remember(f, dir.Inode).id, uint64(p.generation)
		out.SetAttrTimeout(forever)
		f.fillAttr(&out.Attr)
	}
}

func (p *protocol) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	dir := p.lock(in)
	defer p.mu.Unlock()
	if len(name) > unix.NAME_MAX {
		return fuse.Status(unix.ENAMETOOLONG)
	}
	p.fillEntry(out, dir.child(name), dir)
	return fuse.OK
}

func (p *protocol) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status {
	return fuse.ENOSYS
}

func (p *protocol) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	dir.list(in.Offset, func(entry fuse.DirEntry, _ *Inode) bool { return out.AddDirEntry(entry) })
	return fuse.OK
}

func (p *protocol) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	dir.list(in.Offset, func(entry fuse.DirEntry, f *Inode) bool {
		details := out.AddDirLookupEntry(entry)
		if details != nil && entry.Off > dotsCookie {
			p.fillEntry(details, f, dir)
		}
		return details != nil
	})
	return fuse.OK
}

// list passes the entries after a cookie to add, until add returns false.
func (n *node) list(after uint64, add func(fuse.DirEntry, *Inode) bool) {
	dots := []Entry{{".", n.Inode, dotsCookie - 1}, {"..", n.parent, dotsCookie}}
	for _, entries := range [][]Entry{dots, n.Children} {
		first := sort.Search(len(entries), func(i int) bool { return entries[i].cookie > after })
		for _, e := range entries[first:] {
			if e.Inode != nil && !add(fuse.DirEntry{Name: e.Name, Mode: e.Mode, Ino: e.Number, Off: e.cookie}, e.Inode) {
				return
			}
		}
	}
}
