package writable

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs/internal/fuseconn"
)

// Options say where a tree's contents are.
type Options struct {
	// Packs has the reader for each [Extent.Pack]. Every extent must lie within its chunk.
	Packs []*fetch.Reader
	// LocalPath names the file that holds the local extents. It is created if it is missing.
	LocalPath string
	// OnReadError is called with the cause of a failed read, before the reader gets EIO.
	OnReadError func(error)
	// OnMiss is called before a read waits for a chunk to be fetched.
	OnMiss func()
	// IsWarmer reports whether a thread only reads files into the page cache. That does not count as a use of the
	// files, and its errors are not reported.
	IsWarmer func(thread uint32) bool
}

// Filesystem is a mounted tree.
type Filesystem struct {
	answers *protocol
	done    <-chan struct{}
}

// protocol answers the kernel's requests. Every change comes through the kernel, so the kernel may cache everything
// for ever. It also checks permissions and keeps the locks.
type protocol struct {
	fuse.RawFileSystem
	Options
	inodeFlags fuseconn.InodeFlags
	clock      *os.File
	// generation differs for each mount. An overlay stores the node IDs of lower files, which the next mount gives to others.
	generation uint32

	mu           sync.Mutex
	root         *Inode
	local        localFile
	nodes        map[uint64]*node
	lastID       uint64
	lastNumber   uint64
	writers      int // open files that can be written to
	lastMapWrite time.Time
}

// Mount serves root at dir, and owns the tree from then on. It needs root, if only in a user namespace. Set-ID bits
// and devices take effect, so other users must not be able to reach dir. Use umount(2) to end it.
func Mount(dir string, root *Inode, options Options) (*Filesystem, error) {
	p, err := newProtocol(root, options)
	if err != nil {
		return nil, err
	}
	device, err := fuseconn.Mount(dir, 0)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("mounting FUSE at %s: %w", dir, err), p.close())
	}
	// The kernel's writeback cache is left off. It adds a request to each close, rename and unlink, and is throttled hard.
	const capabilities = fuse.CAP_POSIX_ACL | fuse.CAP_DONT_MASK | fuse.CAP_SETXATTR_EXT | fuse.CAP_HANDLE_KILLPRIV_V2 |
		fuse.CAP_READDIRPLUS_AUTO
	done := fuseconn.Serve(device, p, capabilities)
	go func() {
		<-done
		_ = p.close() // every write has already been reported
	}()
	return &Filesystem{p, done}, nil
}

func newProtocol(root *Inode, options Options) (*protocol, error) {
	file, err := os.OpenFile(options.LocalPath, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	clock, err := unix.MemfdCreate("clock", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("memfd_create", err), file.Close())
	}
	p := &protocol{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), Options: options, root: root, nodes: map[uint64]*node{},
		generation: rand.Uint32(),
		inodeFlags: fuseconn.InodeFlagsOf(filepath.Dir(options.LocalPath)),
		clock:      os.NewFile(uintptr(clock), "clock"), local: localFile{File: file, end: info.Size(), checkpointEnd: info.Size()},
	}
	for f := range root.Inodes() {
		p.lastNumber = max(p.lastNumber, f.Number)
	}
	p.remember(root, root)
	return p, nil
}

func (p *protocol) close() error { return errors.Join(p.local.Close(), p.clock.Close()) }

// now returns the time that the kernel would give to a file. That lags behind the wall clock by up to a tick, so with
// the wall clock a file here could look newer than a file elsewhere that was written after it.
func (p *protocol) now() Time {
	var stat unix.Stat_t
	fd := int(p.clock.Fd())
	_ = unix.Fchmod(fd, 0o600) // neither call can fail on a memfd
	_ = unix.Fstat(fd, &stat)
	return TimeOf(time.Unix(stat.Ctim.Unix()))
}

// Done is closed once the filesystem is unmounted and nothing uses it any more.
func (fs *Filesystem) Done() <-chan struct{} { return fs.done }

// Checkpoint is for when the mount's users have ended. It calls read with the whole tree, in which all directories are
// sorted, and which is only valid during the call. The files' contents stay in the local file until the next checkpoint.
func (fs *Filesystem) Checkpoint(read func(root *Inode)) {
	p := fs.answers
	p.mu.Lock()
	defer p.mu.Unlock()
	// The kernel may send a process's last writes after it has ended. But a process that was left behind, such as a
	// build tool's daemon, may keep its files open for good.
	const quiet, longest = 200 * time.Millisecond, 10 * time.Second
	for start := time.Now(); p.writers > 0 && time.Since(start) < longest; {
		if time.Since(start) > quiet && time.Since(p.lastMapWrite) > quiet {
			break
		}
		p.mu.Unlock()
		time.Sleep(time.Millisecond)
		p.mu.Lock()
	}
	p.local.checkpoint()
	read(sorted(p.root, func(*Inode) bool { return true }))
}

// Snapshot is like Checkpoint, but for any moment. It leaves out the files that have been written to and are still open,
// and returns their number.
func (fs *Filesystem) Snapshot(read func(root *Inode)) (unfinished int) {
	p := fs.answers
	p.mu.Lock()
	defer p.mu.Unlock()
	read(sorted(p.root, func(f *Inode) bool {
		isFinished := f.node == nil || !f.node.isBeingWritten
		if !isFinished {
			unfinished++
		}
		return isFinished
	}))
	return unfinished
}

// sorted returns a copy of the directories at and below dir, with the wanted names in order.
func sorted(dir *Inode, isWanted func(*Inode) bool) *Inode {
	copied := *dir
	copied.Children = make([]Entry, 0, len(dir.Children))
	for _, child := range dir.Children {
		if child.Inode == nil || !isWanted(child.Inode) {
			continue
		} else if child.IsDir() {
			child.Inode = sorted(child.Inode, isWanted)
		}
		copied.Children = append(copied.Children, child)
	}
	slices.SortFunc(copied.Children, byName)
	return &copied
}

func (p *protocol) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	var disk unix.Statfs_t
	err := unix.Fstatfs(int(p.local.Fd()), &disk)
	*out = fuse.StatfsOut{
		Blocks: disk.Blocks, Bfree: disk.Bfree, Bavail: disk.Bavail, Files: disk.Files, Ffree: disk.Ffree,
		Bsize: uint32(disk.Bsize), Frsize: uint32(disk.Frsize), NameLen: unix.NAME_MAX,
	}
	return fuse.ToStatus(err)
}

func (p *protocol) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, _ []byte, _ *fuse.IoctlOut, reply []byte) fuse.Status {
	return p.inodeFlags.Answer(in, reply)
}
