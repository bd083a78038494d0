package writable

import (
	"math"
	"slices"
	"strings"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/internal/acl"
	"github.com/lazylayer/lazylayer/fs/internal/fuseconn"
	"github.com/lazylayer/lazylayer/index"
)

const capabilityXattr = "security.capability"

func (f *Inode) change(now Time) { f.Changed, f.Used = now, now.Seconds }

func (f *Inode) modify(now Time) {
	f.Modified = now
	f.change(now)
}

func (f *Inode) fillAttr(out *fuse.Attr) {
	size, allocated := f.Size+int64(len(f.Target)), f.allocated()
	if f.IsDir() {
		size, allocated = blockSize, blockSize
	}
	*out = fuse.Attr{
		Ino: f.Number, Mode: f.Mode, Nlink: f.Links, Rdev: f.Device, Owner: fuse.Owner{Uid: f.UID, Gid: f.GID},
		Size: uint64(size), Blocks: uint64(allocated / 512), Blksize: blockSize,
		Atime: uint64(f.Accessed.Seconds), Atimensec: f.Accessed.Nanos,
		Mtime: uint64(f.Modified.Seconds), Mtimensec: f.Modified.Nanos,
		Ctime: uint64(f.Changed.Seconds), Ctimensec: f.Changed.Nanos,
	}
}

func (p *protocol) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	out.SetTimeout(forever)
	n.fillAttr(&out.Attr)
	return fuse.OK
}

func (p *protocol) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	has, now := func(bits uint32) bool { return in.Valid&bits != 0 }, p.now()
	if has(fuse.FATTR_SIZE) {
		if in.Size > MaxFileSize {
			return fuse.Status(unix.EFBIG)
		}
		p.local.release(n.punch(int64(in.Size), math.MaxInt64))
		n.Size, n.isBeingWritten = int64(in.Size), n.writers > 0
		n.modify(now)
	}
	// A request that sets nothing asks to drop the set-ID bits, unless it only ends the removal of a capability.
	setsNothing := in.Valid&^fuse.FATTR_FH == 0
	isOwner := in.Caller.Uid == 0 || in.Caller.Uid == n.UID
	if setsNothing && !n.IsDir() && !isOwner && n.writers == 0 && n.setIDToDrop(in.Caller.Owner) != 0 {
		return fuse.EPERM // without a writer, it comes from a chown that changes no ID
	}
	if !n.IsDir() && (setsNothing || has(fuse.FATTR_SIZE|fuse.FATTR_UID|fuse.FATTR_GID)) {
		isAsked := setsNothing && (!n.hasLostCapability || in.Caller.Uid != 0)
		n.dropPrivileges(in.Caller.Owner, isAsked || has(fuse.FATTR_KILL_SUIDGID|fuse.FATTR_UID|fuse.FATTR_GID))
	}
	n.hasLostCapability = false
	if has(fuse.FATTR_UID) {
		n.UID = in.Uid
	}
	if has(fuse.FATTR_GID) {
		n.GID = in.Gid
	}
	if has(fuse.FATTR_MODE) {
		n.Mode = n.Type() | in.Mode&0o7777
		n.setAccessACL(n.acl(acl.AccessXattr))
	}
	if has(fuse.FATTR_ATIME_NOW) {
		n.Accessed = now
	} else if has(fuse.FATTR_ATIME) {
		n.Accessed = Time{int64(in.Atime), in.Atimensec}
	}
	if has(fuse.FATTR_MTIME_NOW) {
		n.Modified = now
	} else if has(fuse.FATTR_MTIME) {
		n.Modified = Time{int64(in.Mtime), in.Mtimensec}
	}
	n.hasChosenTime = has(fuse.FATTR_MTIME) && !has(fuse.FATTR_MTIME_NOW) || n.hasChosenTime && !has(fuse.FATTR_SIZE)
	n.change(now)
	out.SetTimeout(forever)
	n.fillAttr(&out.Attr)
	return fuse.OK
}

// dropPrivileges removes what must not outlast a change of a file's content or owner.
func (f *Inode) dropPrivileges(caller fuse.Owner, withSetID bool) {
	f.removeXattr(capabilityXattr)
	if withSetID {
		f.Mode &^= f.setIDToDrop(caller)
	}
}

func (f *Inode) setIDToDrop(caller fuse.Owner) uint32 {
	if f.Mode&unix.S_IXGRP != 0 || caller.Uid != 0 && caller.Gid != f.GID {
		return f.Mode & (unix.S_ISUID | unix.S_ISGID)
	}
	return f.Mode & unix.S_ISUID
}

func (f *Inode) findXattr(name string) (at int, isThere bool) {
	return slices.BinarySearchFunc(f.Xattrs, name, func(x index.Xattr, name string) int { return strings.Compare(x.Name, name) })
}

func (f *Inode) removeXattr(name string) (wasThere bool) {
	at, wasThere := f.findXattr(name)
	if wasThere {
		f.Xattrs = slices.Delete(f.Xattrs, at, at+1)
	}
	return wasThere
}

func (f *Inode) setXattr(name, value string) {
	f.removeXattr(name)
	at, _ := f.findXattr(name)
	f.Xattrs = slices.Insert(f.Xattrs, at, index.Xattr{Name: name, Value: value})
}

// acl returns nil if the file has no valid ACL in that attribute.
func (f *Inode) acl(xattr string) (rules acl.List) {
	if at, isThere := f.findXattr(xattr); isThere {
		rules, _ = acl.Parse(f.Xattrs[at].Value)
	}
	return rules
}

// setAccessACL stores the rules, after making them agree with the file's mode.
func (f *Inode) setAccessACL(rules acl.List) {
	if rules.OnlyRepeatsMode() {
		f.removeXattr(acl.AccessXattr)
		return
	}
	rules.SetMode(f.Mode)
	f.setXattr(acl.AccessXattr, rules.Encode())
}

// inheritACLs applies a directory's default ACL to a new file, and reports whether there is one.
func (f *Inode) inheritACLs(dir *Inode) bool {
	rules := dir.acl(acl.DefaultXattr)
	if len(rules) == 0 {
		return false
	}
	if f.IsDir() {
		f.setXattr(acl.DefaultXattr, rules.Encode())
	}
	f.Mode &= rules.Mode() | ^uint32(0o777)
	f.setAccessACL(rules)
	return true
}

func (p *protocol) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	n := p.lock(in)
	defer p.mu.Unlock()
	if at, isThere := n.findXattr(name); isThere {
		return fuseconn.SizedReply(dest, n.Xattrs[at].Value)
	}
	return 0, fuse.ENODATA
}

func (p *protocol) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	n := p.lock(in)
	defer p.mu.Unlock()
	return fuseconn.ListXattrs(dest, n.Xattrs)
}

func (p *protocol) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	const dropsSetGID = 1 // FUSE_SETXATTR_ACL_KILL_SGID
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	_, isThere := n.findXattr(name)
	namespace, rest, _ := strings.Cut(name, ".")
	switch {
	case name == acl.AccessXattr:
		rules, _ := acl.Parse(string(value)) // the kernel has validated it
		n.Mode = n.Mode&^0o777 | rules.Mode()
		if in.SetXAttrFlags&dropsSetGID != 0 {
			n.Mode &^= unix.S_ISGID
		}
		n.setAccessACL(rules)
	case name != acl.DefaultXattr && namespace != "user" && namespace != "trusted" && namespace != "security":
		return fuse.ENOTSUP
	case rest == "":
		return fuse.EINVAL
	case isThere && in.Flags&unix.XATTR_CREATE != 0:
		return fuse.Status(unix.EEXIST)
	case !isThere && in.Flags&unix.XATTR_REPLACE != 0:
		return fuse.ENODATA
	default:
		n.setXattr(name, string(value))
	}
	n.change(p.now())
	return fuse.OK
}

func (p *protocol) RemoveXAttr(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	n := p.lock(in)
	defer p.mu.Unlock()
	if !n.removeXattr(name) && name != acl.AccessXattr && name != acl.DefaultXattr {
		return fuse.ENODATA
	}
	n.hasLostCapability = name == capabilityXattr
	n.change(p.now())
	return fuse.OK
}
