package fs

import (
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/internal/fuseconn"
)

const (
	// forever is how long the kernel may cache anything, because a tree never changes.
	forever   = 10 * 365 * 24 * time.Hour
	blockSize = 4096
)

// protocol answers the kernel's FUSE requests. Node IDs are indexes into the tree, so lookups need no tracking
// and Forget has nothing to do. Open, OpenDir, Flush and Lseek return ENOSYS, after which the kernel handles
// them by itself and keeps its caches. On some kernels, Open must not: see mustAnswerOpen.
type protocol struct {
	fuse.RawFileSystem
	tree       *Tree
	options    MountOptions
	firstInode uint64
	inodeFlags fuseconn.InodeFlags
	// generation differs for each mount. overlayfs stores the node ID of each file that it copies up, and would
	// otherwise take another file of a later mount for that one.
	generation uint32
}

func (p *protocol) inode(n *node) uint64 { return p.firstInode + n.id - 1 }

func (p *protocol) node(id uint64) *node { return p.tree.nodes[id-1] }

func (p *protocol) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if !mustAnswerOpen() {
		return fuse.ENOSYS
	}
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	return fuse.OK
}

func (p *protocol) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (p *protocol) Lookup(_ <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	if len(name) > unix.NAME_MAX {
		return fuse.Status(unix.ENAMETOOLONG)
	}
	p.fillEntry(out, p.node(in.NodeId).dir.served(name))
	return fuse.OK
}

// fillEntry fills the reply to a lookup. n is nil for a missing name, and the kernel caches that result too.
func (p *protocol) fillEntry(out *fuse.EntryOut, n *node) {
	out.SetEntryTimeout(forever)
	if n != nil {
		out.NodeId, out.Generation = n.id, uint64(p.generation)
		out.SetAttrTimeout(forever)
		p.fillAttr(&out.Attr, n)
	}
}

func (p *protocol) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.SetTimeout(forever)
	p.fillAttr(&out.Attr, p.node(in.NodeId))
	return fuse.OK
}

func (p *protocol) fillAttr(out *fuse.Attr, n *node) {
	*out = fuse.Attr{
		Ino: p.inode(n), Mode: n.mode, Nlink: n.links, Rdev: n.device, Blksize: blockSize,
		Owner: fuse.Owner{Uid: n.uid, Gid: n.gid},
	}
	switch {
	case n.dir != nil:
		out.Size = blockSize
	case n.is(unix.S_IFREG):
		out.Size = uint64(n.content.entry.Size)
	}
	out.Blocks = (out.Size + blockSize - 1) / blockSize * (blockSize / 512)
	if n.is(unix.S_IFLNK) {
		out.Size = uint64(len(n.target))
	}
	accessed, modified, changed := time.Unix(0, n.accessTime), time.Unix(0, n.modTime), time.Unix(0, p.tree.created)
	out.SetTimes(&accessed, &modified, &changed)
}

func (p *protocol) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	return []byte(p.node(in.NodeId).target), fuse.OK
}

func (p *protocol) IsQuick(in *fuse.ReadIn) bool { return p.node(in.NodeId).content.isQuick() }

// Read ignores interrupts, because a process that has mapped the file would get SIGBUS from EINTR. The source's
// timeout limits the wait instead.
func (p *protocol) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	warming := p.options.IsWarmer != nil && p.options.IsWarmer(in.Pid)
	n, err := p.node(in.NodeId).content.readAt(buffer[:in.Size], int64(in.Offset), warming)
	if err != nil {
		if p.options.OnReadError != nil && !warming { // a process that needs the bytes will read them again
			p.options.OnReadError(err)
		}
		return nil, fuse.EIO
	}
	return fuse.ReadResultData(buffer[:n]), fuse.OK
}

func (p *protocol) ReadDir(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	p.list(in, func(entry fuse.DirEntry, _ *node) bool { return out.AddDirEntry(entry) })
	return fuse.OK
}

func (p *protocol) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	p.list(in, func(entry fuse.DirEntry, n *node) bool {
		details := out.AddDirLookupEntry(entry)
		if details != nil && entry.Name != "." && entry.Name != ".." {
			p.fillEntry(details, n)
		}
		return details != nil
	})
	return fuse.OK
}

// list passes a directory's entries to add, starting at the requested offset, until add returns false.
func (p *protocol) list(in *fuse.ReadIn, add func(fuse.DirEntry, *node) bool) {
	dir := p.node(in.NodeId)
	names := dir.dir.names()
	for position := in.Offset; position < uint64(len(names))+2; position++ {
		name, n := ".", dir
		switch {
		case position >= 2:
			name = names[position-2]
			n = dir.dir.served(name)
		case position == 1:
			name = ".."
			if dir.dir.parent != nil {
				n = dir.dir.parent
			}
		}
		if !add(fuse.DirEntry{Name: name, Mode: n.mode, Ino: p.inode(n), Off: position + 1}, n) {
			return
		}
	}
}

func (p *protocol) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, dest []byte) (uint32, fuse.Status) {
	if value, ok := p.node(in.NodeId).xattr(name); ok {
		return fuseconn.SizedReply(dest, value)
	}
	return 0, fuse.ENODATA
}

func (p *protocol) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, dest []byte) (uint32, fuse.Status) {
	return fuseconn.ListXattrs(dest, p.node(in.NodeId).xattrs)
}

func (p *protocol) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, _ []byte, _ *fuse.IoctlOut, reply []byte) fuse.Status {
	return p.inodeFlags.Answer(in, reply)
}

func (p *protocol) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: blockSize, Frsize: blockSize, NameLen: unix.NAME_MAX, Files: uint64(len(p.tree.nodes))}
	return fuse.OK
}
