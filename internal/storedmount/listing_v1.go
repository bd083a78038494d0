package storedmount

import (
	"archive/tar"
	"math"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
)

var typesOfVersion1 = map[uint64]uint32{
	tar.TypeDir: unix.S_IFDIR, tar.TypeReg: unix.S_IFREG, tar.TypeSymlink: unix.S_IFLNK, tar.TypeFifo: unix.S_IFIFO,
}

// fileOfVersion1 reads a row of a listing that has no inode numbers, change times or extents.
func (r *listingReader) fileOfVersion1() *writable.Inode {
	fileType := typesOfVersion1[r.Unsigned(math.MaxUint8, "a type")]
	r.Check(fileType != 0, "a type is not known")
	f := &writable.Inode{Number: uint64(r.names), Mode: fileType | uint32(r.Unsigned(0o7777, "a mode")), UID: r.id(), GID: r.id()}
	modified := nanosOf(r.previous.Modified) + r.Signed()
	f.Modified, f.Accessed = writable.TimeOf(time.Unix(0, modified)), writable.TimeOf(time.Unix(0, modified+r.Signed()))
	f.Changed, f.Used, r.previous.Modified = r.now, r.stored.Used.Unix(), f.Modified
	r.readXattrs(f)
	switch fileType {
	case unix.S_IFLNK:
		f.Target = r.target()
	case unix.S_IFREG:
		return r.contentOfVersion1(f)
	}
	return f
}

// contentOfVersion1 returns the file that was read first, if the row is for another name of it.
func (r *listingReader) contentOfVersion1(f *writable.Inode) *writable.Inode {
	link := int(r.Unsigned(uint64(len(r.linked)+1), "the number of a hard link"))
	f.Size = int64(r.Unsigned(writable.MaxFileSize, "a size"))
	if f.Size > 0 {
		pack := int32(r.Unsigned(maxPacks, "the number of a pack"))
		if r.Check(int(pack) < len(r.nextChunk), "a pack is not listed"); r.Err == nil {
			f.Extents = []writable.Extent{{Size: f.Size, Pack: pack, Chunk: r.chunk(pack)}}
		}
	}
	if link > len(r.linked) {
		r.linked = append(r.linked, f)
	} else if link > 0 {
		return r.linked[link-1]
	}
	return f
}
