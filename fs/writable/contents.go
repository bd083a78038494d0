package writable

// This file reads and writes regular files.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// MaxFileSize is the largest size of a file, as on ext4.
const MaxFileSize = 1<<44 - blockSize

// writerHandle is the handle of every file that is open for writing.
const writerHandle = 1

func (p *protocol) isWarmer(in *fuse.InHeader) bool { return p.IsWarmer != nil && p.IsWarmer(in.Pid) }

func (p *protocol) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	if !p.isWarmer(&in.InHeader) {
		n.Used = time.Now().Unix()
	}
	p.open(n, in.Flags, out)
	return fuse.OK
}

func (p *protocol) open(n *node, flags uint32, out *fuse.OpenOut) {
	out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	if flags&unix.O_ACCMODE != unix.O_RDONLY {
		out.Fh, n.hasChosenTime = writerHandle, false
		n.writers++
		p.writers++
	}
}

func (p *protocol) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	if in.Fh == writerHandle {
		p.writers--
		n.writers--
		n.isBeingWritten = n.isBeingWritten && n.writers > 0
	}
}

// Flush and Fsync return ENOSYS, after which the kernel only sends its dirty pages. A filesystem does not outlast a crash.
func (p *protocol) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }
func (p *protocol) Fsync(<-chan struct{}, *fuse.FsyncIn) fuse.Status { return fuse.ENOSYS }

func (p *protocol) IsQuick(in *fuse.ReadIn) bool {
	const maxQuickSize = 32 << 10
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	for _, e := range n.between(int64(in.Offset), int64(in.Offset)+int64(in.Size)) {
		if e.Pack != Local && (n.Size > maxQuickSize || !p.Packs[e.Pack].IsCached(int(e.Chunk))) {
			return false
		}
	}
	return true
}

// Read ignores interrupts, because a process that has mapped the file would get SIGBUS from EINTR.
func (p *protocol) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	offset, isWarmer := int64(in.Offset), p.isWarmer(&in.InHeader)
	data, stored, err := p.readLocal(in, buffer)
	for i := 0; err == nil && i < len(stored); i++ {
		e := stored[i]
		read := p.Packs[e.Pack].ReadChunk
		if isWarmer {
			read = p.Packs[e.Pack].WarmChunk
		} else if p.OnMiss != nil && !p.Packs[e.Pack].IsCached(int(e.Chunk)) {
			p.OnMiss()
		}
		_, err = read(context.Background(), int(e.Chunk), data[e.Offset-offset:][:e.Size], int(e.At))
	}
	if err != nil {
		if p.OnReadError != nil && !isWarmer { // a process that needs the bytes will read them again
			p.OnReadError(fmt.Errorf("reading a stored file: %w", err))
		}
		return nil, fuse.EIO
	}
	return fuse.ReadResultData(data), fuse.OK
}

// readLocal does the part of a read that needs the lock. It returns the extents that must still be read from packs.
func (p *protocol) readLocal(in *fuse.ReadIn, buffer []byte) (data []byte, stored []Extent, _ error) {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	start := int64(in.Offset)
	data = buffer[:max(min(int64(in.Size), n.Size-start), 0)]
	filled := int64(0)
	for _, e := range n.between(start, start+int64(len(data))) {
		clear(data[filled : e.Offset-start])
		filled = e.End() - start
		if e.Pack != Local {
			stored = append(stored, e)
		} else if _, err := p.local.ReadAt(data[e.Offset-start:filled], e.At); err != nil {
			return nil, nil, err
		}
	}
	clear(data[filled:])
	if !p.isWarmer(&in.InHeader) && in.Flags&unix.O_NOATIME == 0 && n.isAccessTimeStale() {
		n.Accessed = p.now()
	}
	return data, stored, nil
}

// isAccessTimeStale follows the rule of the relatime mount option.
func (f *Inode) isAccessTimeStale() bool {
	const day = 24 * 60 * 60
	return f.Accessed.Compare(f.Modified) <= 0 || f.Accessed.Compare(f.Changed) <= 0 || f.Accessed.Seconds+day <= f.Used
}

func (p *protocol) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	e := Extent{Offset: int64(in.Offset), Size: int64(len(data)), Pack: Local}
	if e.Offset > MaxFileSize-e.Size {
		return 0, fuse.Status(unix.EFBIG)
	}
	var err error
	if e.At, err = p.local.append(data); err != nil {
		errno := unix.EIO
		errors.As(err, &errno)
		return 0, fuse.Status(errno)
	}
	p.local.release(n.punch(e.Offset, e.End()))
	n.fill(e)
	n.Size, n.isBeingWritten = max(n.Size, e.End()), true
	isFromMap := in.WriteFlags&fuse.WRITE_CACHE != 0
	if isFromMap {
		p.lastMapWrite = time.Now()
	} else {
		n.dropPrivileges(in.Owner, in.WriteFlags&fuse.WRITE_KILL_SUIDGID != 0)
	}
	if !isFromMap || !n.hasChosenTime { // the pages of a map arrive late, and must not undo a time that was set since
		n.modify(p.now())
	}
	return uint32(len(data)), fuse.OK
}

// Fallocate reserves nothing, because a write never goes to the place of an earlier one.
func (p *protocol) Fallocate(_ <-chan struct{}, in *fuse.FallocateIn) fuse.Status {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	start, end := int64(in.Offset), int64(in.Offset+in.Length)
	if end > MaxFileSize {
		return fuse.Status(unix.EFBIG)
	}
	if in.Mode&(unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_ZERO_RANGE) != 0 {
		p.local.release(n.punch(start, end))
	}
	if in.Mode&unix.FALLOC_FL_KEEP_SIZE == 0 {
		n.Size = max(n.Size, end)
	}
	n.isBeingWritten = true
	n.modify(p.now())
	return fuse.OK
}

func (p *protocol) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	n := p.lock(&in.InHeader)
	defer p.mu.Unlock()
	if in.Offset >= uint64(n.Size) {
		return fuse.Status(unix.ENXIO)
	} else if in.Whence == unix.SEEK_HOLE {
		out.Offset = uint64(n.nextHole(int64(in.Offset)))
		return fuse.OK
	}
	out.Offset = uint64(n.nextData(int64(in.Offset)))
	if out.Offset == uint64(n.Size) {
		return fuse.Status(unix.ENXIO)
	}
	return fuse.OK
}
