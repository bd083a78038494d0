package writable

// This file creates, moves and removes names. The kernel has already checked that a new name is free, that an old one
// exists and has the right type, and that no directory moves into itself.

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// newInode returns a file for dir that has no name yet.
func (p *protocol) newInode(dir *node, owner fuse.Owner, mode, umask uint32) *Inode {
	now := p.now()
	p.lastNumber++
	f := &Inode{Number: p.lastNumber, Mode: mode, UID: owner.Uid, GID: owner.Gid, Accessed: now}
	f.modify(now)
	if f.IsDir() {
		f.Links, f.Mode = 1, f.Mode|dir.Mode&unix.S_ISGID
	}
	if dir.Mode&unix.S_ISGID != 0 {
		f.GID = dir.GID
	}
	if f.Type() != unix.S_IFLNK && !f.inheritACLs(dir.Inode) {
		f.Mode &^= umask
	}
	return f
}

// add gives a file a new name, and tells the kernel of it.
func (p *protocol) add(dir *node, name string, f *Inode, out *fuse.EntryOut) fuse.Status {
	f.Links++
	dir.set(name, f, f.Changed)
	p.fillEntry(out, f, dir)
	return fuse.OK
}

func (p *protocol) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	f := p.newInode(dir, in.Owner, in.Mode, in.Umask)
	f.Device = in.Rdev
	return p.add(dir, name, f, out)
}

func (p *protocol) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	return p.add(dir, name, p.newInode(dir, in.Owner, unix.S_IFDIR|in.Mode, in.Umask), out)
}

func (p *protocol) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	dir := p.lock(in)
	defer p.mu.Unlock()
	f := p.newInode(dir, in.Owner, unix.S_IFLNK|0o777, 0)
	f.Target = target
	return p.add(dir, name, f, out)
}

func (p *protocol) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	n := p.lock(in)
	defer p.mu.Unlock()
	return []byte(n.Target), fuse.OK
}

func (p *protocol) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	f := p.newInode(dir, in.Owner, in.Mode, in.Umask)
	p.add(dir, name, f, &out.EntryOut)
	p.open(f.node, in.Flags, &out.OpenOut)
	f.node.isBeingWritten = f.node.writers > 0
	return fuse.OK
}

func (p *protocol) Tmpfile(_ <-chan struct{}, in *fuse.CreateIn, out *fuse.CreateOut) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	f := p.newInode(dir, in.Owner, in.Mode, in.Umask)
	p.fillEntry(&out.EntryOut, f, dir)
	out.Nlink = 1 // the kernel takes one link away
	p.open(f.node, in.Flags, &out.OpenOut)
	return fuse.OK
}

func (p *protocol) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	dir := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	f := p.nodes[in.Oldnodeid].Inode
	f.change(p.now())
	return p.add(dir, name, f, out)
}

// dropName notes that one of the file's names is gone. Forget frees its content.
func (f *Inode) dropName(now Time) {
	f.Links--
	if f.IsDir() {
		f.Links = 0
	}
	f.change(now)
}

func (p *protocol) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	dir := p.lock(in)
	defer p.mu.Unlock()
	f, now := dir.child(name), p.now()
	if !f.isEmpty() {
		return fuse.Status(unix.ENOTEMPTY)
	}
	dir.set(name, nil, now)
	f.dropName(now)
	return fuse.OK
}

func (p *protocol) Rmdir(cancel <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return p.Unlink(cancel, in, name)
}

func (p *protocol) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	from := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	to, now := p.nodes[in.Newdir], p.now()
	moved, replaced := from.child(oldName), to.child(newName)
	var left *Inode // what the old name refers to afterwards
	switch {
	case in.Flags&unix.RENAME_EXCHANGE != 0:
		left = replaced
		left.moveTo(from, now)
	case replaced != nil && !replaced.isEmpty():
		return fuse.Status(unix.ENOTEMPTY)
	case replaced != nil:
		replaced.dropName(now)
	}
	if in.Flags&unix.RENAME_WHITEOUT != 0 { // for an overlay that has its upper directory here
		left = p.newInode(from, in.Owner, unix.S_IFCHR, 0)
		left.Links = 1
	}
	from.set(oldName, left, now)
	to.set(newName, moved, now)
	moved.moveTo(to, now)
	return fuse.OK
}

func (f *Inode) moveTo(dir *node, now Time) {
	f.change(now)
	f.node.parent = dir.Inode // the kernel knows a file that it renames
}
