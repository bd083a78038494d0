package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// operations has weights that let the tree grow, so that each run inherits many files.
var operations = map[string]struct {
	weight int
	apply  func(*player) error
}{
	"create":           {8, (*player).create},
	"mkdir":            {4, func(p *player) error { return unix.Mkdir(p.unused(dirNames), p.mode()) }},
	"symlink":          {1, (*player).symlink},
	"link":             {3, func(p *player) error { return unix.Link(p.existing(fileNames), p.unused(fileNames)) }},
	"mkfifo":           {1, func(p *player) error { return unix.Mknod(p.unused(fileNames), unix.S_IFIFO|p.mode(), 0) }},
	"mksocket":         {1, func(p *player) error { return unix.Mknod(p.unused(fileNames), unix.S_IFSOCK|p.mode(), 0) }},
	"rename":           {4, func(p *player) error { return p.rename(0) }},
	"rename-noreplace": {2, func(p *player) error { return p.rename(unix.RENAME_NOREPLACE) }},
	"rename-exchange":  {2, func(p *player) error { return p.rename(unix.RENAME_EXCHANGE) }},
	"unlink":           {3, func(p *player) error { return unix.Unlink(p.existing(fileNames)) }},
	"rmdir":            {2, func(p *player) error { return unix.Rmdir(p.existing(dirNames)) }},
	"hold":             {2, (*player).hold},
	"use-unlinked":     {1, (*player).useUnlinked},
	"tmpfile":          {2, (*player).tmpfile},
	"read":             {5, func(p *player) error { return p.withFile(unix.O_RDONLY, p.read) }},
	"write":            {2, (*player).overwrite},
	"append":           {3, func(p *player) error { return p.withFile(unix.O_WRONLY|unix.O_APPEND, p.write) }},
	"pwrite":           {5, func(p *player) error { return p.withFile(oneOf(p, unix.O_WRONLY, unix.O_RDWR), p.pwrite) }},
	"truncate":         {2, func(p *player) error { return unix.Truncate(p.regularFile(), p.offset()) }},
	"ftruncate":        {1, func(p *player) error { return p.withFile(unix.O_WRONLY, p.ftruncate) }},
	"allocate":         {1, func(p *player) error { return p.fallocate(p.keepSizeOrNot()) }},
	"punch":            {2, func(p *player) error { return p.fallocate(punchHole) }},
	"zero-range":       {2, func(p *player) error { return p.fallocate(unix.FALLOC_FL_ZERO_RANGE | p.keepSizeOrNot()) }},
	"sparse":           {3, (*player).changeSparseFile},
	"copy-range":       {3, (*player).copyRange},
	"map":              {3, func(p *player) error { return p.withFile(unix.O_RDWR, p.writeMapped) }},
	"fsync":            {1, (*player).fsync},
	"chmod":            {3, func(p *player) error { return unix.Chmod(p.anything(), p.mode()) }},
	"chown":            {4, (*player).chown},
	"utimes":           {5, (*player).utimes},
	"setxattr":         {4, (*player).setXattr},
	"removexattr":      {2, (*player).removeXattr},
	"getxattr":         {2, (*player).getXattr},
	"access-acl":       {2, func(p *player) error { return unix.Setxattr(p.anything(), accessACL, p.acl(), 0) }},
	"default-acl":      {2, func(p *player) error { return unix.Setxattr(p.existing(dirNames), defaultACL, p.acl(), 0) }},
	"list":             {2, (*player).list},
	"list-and-delete":  {1, (*player).listAndDelete},
}

const (
	punchHole  = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	accessACL  = "system.posix_acl_access"
	defaultACL = "system.posix_acl_default"
	capability = "security.capability"
)

func (p *player) create() error {
	return p.withOpen(p.unused(fileNames), unix.O_CREAT|unix.O_WRONLY|oneOf(p, 0, unix.O_EXCL, unix.O_TRUNC), p.mode(), p.write)
}

// symlink makes only targets that lead downwards, so that no operation leaves the directory.
func (p *player) symlink() error {
	return unix.Symlink(noted(p, "target=%q", oneOf(p, "f", "g", "a", "a/f", "b/c")), p.unused(fileNames))
}

func (p *player) rename(flags uint) error {
	names := p.someNames()
	from := p.existing(names)
	to := oneOf(p, p.existing, p.unused)(names)
	return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags)
}

func (p *player) hold() error {
	const most = 4
	fd, err := unix.Open(p.regularFile(), oneOf(p, unix.O_RDWR, unix.O_RDWR, unix.O_RDONLY)|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	if p.held = append(p.held, fd); len(p.held) > most {
		err, p.held = unix.Close(p.held[0]), p.held[1:]
	}
	return err
}

func (p *player) useUnlinked() error {
	path := p.regularFile()
	return p.withOpen(path, unix.O_RDWR, 0, func(fd int) error {
		return errors.Join(unix.Unlink(path), p.read(fd), p.pwrite(fd), p.read(fd), unix.Fchmod(fd, p.mode()))
	})
}

func (p *player) tmpfile() error {
	return p.withOpen(p.existing(dirNames), unix.O_TMPFILE|unix.O_RDWR, p.mode(), func(fd int) error {
		if err := p.write(fd); err != nil || p.IntN(4) == 0 {
			return err
		}
		name := fmt.Sprint("/proc/self/fd/", fd)
		return unix.Linkat(unix.AT_FDCWD, name, unix.AT_FDCWD, p.unused(fileNames), unix.AT_SYMLINK_FOLLOW)
	})
}

func (p *player) read(fd int) error {
	data := make([]byte, p.length())
	count, err := unix.Pread(fd, data, p.offset()/oneOf[int64](p, 1, 100))
	p.note("read:", hash(data[:max(count, 0)]))
	return err
}

func (p *player) write(fd int) error {
	count, err := unix.Write(fd, p.data())
	p.note("written:", count)
	return err
}

func (p *player) overwrite() error {
	return p.withFile(unix.O_WRONLY|oneOf(p, 0, unix.O_TRUNC, unix.O_SYNC), p.write)
}

func (p *player) pwrite(fd int) error {
	count, err := unix.Pwrite(fd, p.data(), p.offset())
	p.note("written:", count)
	return err
}

func (p *player) ftruncate(fd int) error { return unix.Ftruncate(fd, p.offset()) }

func (p *player) keepSizeOrNot() uint32 { return oneOf[uint32](p, 0, unix.FALLOC_FL_KEEP_SIZE) }

func (p *player) fallocate(mode uint32) error {
	return p.withFile(unix.O_WRONLY, func(fd int) error {
		return unix.Fallocate(fd, noted(p, "flags=%#x", mode), p.offset(), int64(p.length()))
	})
}

func (p *player) changeSparseFile() error {
	path := noted(p, "%s", sparseDir+"/"+oneOf(p, "f", "g"))
	offset, length := noted(p, "offset=%d", p.Int64N(400)*page), noted(p, "length=%d", (1+p.Int64N(80))*page)
	return p.withOpen(path, unix.O_CREAT|unix.O_WRONLY, 0o666, func(fd int) error {
		switch noted(p, "%s", oneOf(p, "write", "write", "write", "punch", "punch", "truncate")) {
		case "punch":
			return unix.Fallocate(fd, punchHole, offset, length)
		case "truncate":
			return unix.Ftruncate(fd, offset)
		}
		data := make([]byte, length)
		_, _ = p.source.Read(data) // it cannot fail
		_, err := unix.Pwrite(fd, data, offset)
		return err
	})
}

// copyRange repeats the call, because a filesystem may copy less than it was asked to.
func (p *player) copyRange() error {
	return p.withFile(unix.O_RDONLY, func(from int) error {
		return p.withFile(unix.O_WRONLY, func(to int) error {
			source, target := p.offset()*p.Int64N(2), p.offset()
			for left := p.length(); left > 0; {
				count, err := unix.CopyFileRange(from, &source, to, &target, left, 0)
				if err != nil || count == 0 {
					return err
				}
				left -= count
			}
			return nil
		})
	})
}

// writeMapped sets the time itself at the end, because a filesystem may date such a write at any moment until it is
// synced.
func (p *player) writeMapped(fd int) error {
	size, err := unix.Seek(fd, 0, io.SeekEnd)
	if err != nil {
		return err
	}
	memory, err := unix.Mmap(fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	copy(memory[p.offset()%size:], p.data())
	if p.IntN(2) == 0 {
		err = unix.Msync(memory, unix.MS_SYNC)
	}
	p.note("mapped:", hash(memory))
	return errors.Join(err, unix.Munmap(memory), unix.Futimes(fd, nil))
}

func (p *player) fsync() error {
	return p.withOpen(p.anything(), unix.O_RDONLY, 0, oneOf(p, unix.Fsync, unix.Fdatasync))
}

func (p *player) chown() error {
	user, group := oneOf(p, -1, 0, otherUser, otherUser, 7), oneOf(p, -1, 0, otherGroup, secondGroup, 7)
	return unix.Lchown(p.anything(), noted(p, "user=%d", user), noted(p, "group=%d", group))
}

// utimes prints the access time only here, because when a read changes it depends on the mount's options.
func (p *player) utimes() error {
	date := func() unix.Timespec {
		at := time.Date(oneOf(p, 1950, 1970, 2001, 2015, 2100), 1, 1, 0, 0, p.IntN(1e7), p.IntN(1e9), time.UTC)
		return unix.NsecToTimespec(at.UnixNano())
	}
	now, unchanged := unix.Timespec{Nsec: unix.UTIME_NOW}, unix.Timespec{Nsec: unix.UTIME_OMIT}
	path, times := p.anything(), []unix.Timespec{date(), oneOf(p, date(), date(), date(), now, unchanged)}
	if err := unix.UtimesNanoAt(unix.AT_FDCWD, path, noted(p, "%v", times), unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return err
	}
	var stat unix.Stat_t
	err := unix.Lstat(path, &stat)
	p.note("accessed:", describeTime(stat.Atim))
	return err
}

func (p *player) xattrName(others ...string) string {
	names := []string{"user.a", "user.a", "user.b", "user.overlay.opaque", "trusted.a", capability}
	return noted(p, "%s", oneOf(p, append(names, others...)...))
}

func (p *player) setXattr() error {
	name, value := p.xattrName(), oneOf(p, "", "y", "\x00\xff\n", fmt.Sprint(p.Uint64()))
	if name == capability {
		value = "\x01\x00\x00\x02\x00\x20" + string(make([]byte, 14)) // cap_net_raw=ep
	}
	flags := noted(p, "flags=%d", oneOf(p, 0, 0, unix.XATTR_CREATE, unix.XATTR_REPLACE))
	return unix.Lsetxattr(p.anything(), name, []byte(noted(p, "%q", value)), flags)
}

func (p *player) removeXattr() error {
	return unix.Lremovexattr(p.anything(), p.xattrName(accessACL, defaultACL))
}

// getXattr also asks for the size alone, and with too small a buffer.
func (p *player) getXattr() error {
	path, value := p.anything(), make([]byte, oneOf(p, 0, 2, 100, 100))
	length, err := unix.Lgetxattr(path, p.xattrName(accessACL, defaultACL), value)
	p.note(length, hash(value))
	all, listErr := describeXattrs(path)
	p.note("all:", outcome(listErr), all)
	return err
}

// acl returns an ACL in the kernel's encoding. One that names no user is the same as a mode.
func (p *player) acl() []byte {
	const version, noID = 2, 1<<32 - 1
	const owner, namedUser, group, mask, others = 0x01, 0x02, 0x04, 0x10, 0x20
	encoded := binary.LittleEndian.AppendUint32(nil, version)
	for _, tag := range oneOf(p, []uint16{owner, namedUser, group, mask, others}, []uint16{owner, group, others}) {
		id := uint32(noID)
		if tag == namedUser {
			id = otherUser
		}
		encoded = binary.LittleEndian.AppendUint16(encoded, tag)
		encoded = binary.LittleEndian.AppendUint16(encoded, oneOf[uint16](p, 7, 7, 7, 7, 5, 6, 0))
		encoded = binary.LittleEndian.AppendUint32(encoded, id)
	}
	return noted(p, "acl=%x", encoded)
}

func (p *player) list() error {
	entries, err := os.ReadDir(p.existing(dirNames))
	p.note(entries)
	return err
}

// listAndDelete fills a directory beyond what one call returns, and deletes each new name as soon as it is listed.
// Every name must be listed exactly once.
func (p *player) listAndDelete() error {
	const added, prefix = 150, "a long name that soon fills a page of the listing "
	return p.withOpen(p.existing(dirNames), unix.O_RDONLY|unix.O_DIRECTORY, 0, func(dir int) error {
		for i := range added {
			if err := unix.Mknodat(dir, fmt.Sprint(prefix, i), unix.S_IFREG|0o644, 0); err != nil {
				return err
			}
		}
		var kept []string
		for buffer, deleted := make([]byte, 1024), 0; ; {
			length, err := unix.Getdents(dir, buffer)
			if err != nil || length == 0 {
				p.note("deleted:", deleted, "kept:", slices.Sorted(slices.Values(kept)))
				return err
			}
			_, _, names := unix.ParseDirent(buffer[:length], -1, nil)
			for _, name := range names {
				if !strings.HasPrefix(name, prefix) {
					kept = append(kept, name)
					continue
				}
				if err := unix.Unlinkat(dir, name, 0); err != nil {
					return err
				}
				deleted++
			}
		}
	})
}
