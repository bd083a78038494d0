package storedmount

import (
	"fmt"
	"math"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/util/varints"
)

// Limits of the format.
const (
	listingVersion  = 2
	maxNames        = 2 << 20
	maxXattrs       = 2 << 20 // in a listing
	maxExtents      = 8 << 20 // in a listing
	maxPathLength   = 3072    // leaves room for the path of the directory to extract into
	maxListingBytes = 256 << 20
)

// A row's kind is anotherName, or twice the file's mode, plus hasOtherNames.
const (
	anotherName   = 0
	hasOtherNames = 1
)

var (
	errTooManyNames = fmt.Errorf("it has more than %d files", maxNames)
	errLongPath     = fmt.Errorf("a path in it has more than %d bytes", maxPathLength)
)

// Inputs returns the record of inputs in the blob of the mount's listing. The record is empty if the blob has none.
func (s Stored) Inputs(blob []byte) *inputs.Record {
	text, _ := openDocument(1, s.Listing, blob, inputs.MaxEncodedSize)
	return inputs.Decode(text)
}

// Tree verifies and decodes the blob of the mount's listing. No name in the result can escape its directory.
func (s Stored) Tree(blob []byte) (*Tree, error) {
	text, err := openDocument(0, s.Listing, blob, maxListingBytes)
	if err != nil {
		return nil, fmt.Errorf("its listing: %w", err)
	}
	return s.decode(text, false)
}

// Decode decodes what [Encode] has made of a lazy mount on this machine. The limits of a cache do not apply to it.
func Decode(text []byte, packs []Pack) (*Tree, error) { return Stored{Packs: packs}.decode(text, true) }

func (s Stored) decode(text []byte, isOwn bool) (*Tree, error) {
	r := listingReader{Reader: varints.Reader{Rest: text}, stored: s, isOwn: isOwn, nextChunk: make([]int64, len(s.Packs))}
	r.now, r.version = writable.TimeOf(time.Now()), r.Unsigned(math.MaxUint8, "its version")
	if r.Err == nil && r.version != 1 && r.version != listingVersion {
		return nil, fmt.Errorf("this release does not know version %d of a listing", r.version)
	}
	root := r.entry(0)
	r.Check(root.Name == "" && root.IsDir() && len(r.Rest) == 0, "it is not one directory")
	if r.Err != nil {
		return nil, fmt.Errorf("its listing is %w: %w", index.ErrCorrupt, r.Err)
	}
	return &Tree{Root: root.Inode, Packs: s.Packs, isByEntry: r.version == 1}, nil
}

type listingReader struct {
	varints.Reader
	stored  Stored
	isOwn   bool
	version uint64
	now     writable.Time

	names, xattrs, extents int
	linked                 []*writable.Inode
	previous               writable.Inode
	nextChunk              []int64
}

// checkForeign is Check, for a rule that only a listing from a cache must follow.
func (r *listingReader) checkForeign(holds bool, otherwise string) {
	r.Check(holds || r.isOwn, otherwise)
}

func (r *listingReader) entry(parentLength int) writable.Entry {
	r.names++
	name := r.Text(unix.NAME_MAX, "the length of a name")
	r.checkForeign(r.names <= maxNames+1, "the number of names is past its limit")
	r.checkForeign(parentLength+len(name) <= maxPathLength+1, "the length of a path is past its limit")
	var f *writable.Inode
	if r.version == 1 {
		f = r.fileOfVersion1()
	} else {
		f = r.file()
	}
	f.Links++
	if f.IsDir() {
		r.children(f, parentLength+len(name)+1)
	}
	return writable.Entry{Name: name, Inode: f}
}

func (r *listingReader) file() *writable.Inode {
	kind := r.Unsigned((unix.S_IFMT|0o7777)<<1|hasOtherNames, "a mode")
	if kind == anotherName {
		number := r.Unsigned(math.MaxUint32, "the number of a hard link")
		if r.Check(number < uint64(len(r.linked)), "a hard link leads nowhere"); r.Err != nil {
			return &writable.Inode{}
		}
		return r.linked[number]
	}
	f := &writable.Inode{Mode: uint32(kind >> 1), UID: r.id(), GID: r.id()}
	if kind&hasOtherNames != 0 {
		r.Check(!f.IsDir(), "a directory has several names")
		r.linked = append(r.linked, f)
	}
	f.Number = r.previous.Number + uint64(r.Signed())
	f.Modified = r.time(r.previous.Modified)
	f.Accessed, f.Changed, f.Used = r.time(f.Modified), r.time(f.Modified), r.previous.Used+r.Signed()
	r.previous = *f
	if !r.isOwn && f.Changed.Compare(r.now) > 0 { // by another machine's clock, it would seem to have been written here
		f.Changed, f.Used = r.now, r.now.Seconds
	}
	r.readXattrs(f)
	switch f.Type() {
	case unix.S_IFLNK:
		f.Target = r.target()
	case unix.S_IFCHR, unix.S_IFBLK:
		f.Device = uint32(r.Unsigned(math.MaxUint32, "a device"))
		r.checkForeign(!isDevice(f), "it has a device")
	case unix.S_IFREG:
		r.content(f)
	case unix.S_IFDIR, unix.S_IFIFO, unix.S_IFSOCK:
	default:
		r.Check(false, "a type is not known")
	}
	return f
}

func (r *listingReader) id() uint32 { return uint32(r.Unsigned(math.MaxUint32-1, "a user or group")) }

func (r *listingReader) time(base writable.Time) writable.Time {
	seconds, nanos := base.Seconds+r.Signed(), int64(base.Nanos)+r.Signed()
	r.Check(0 <= nanos && nanos < int64(time.Second), "a time is not valid")
	return writable.Time{Seconds: seconds, Nanos: uint32(nanos)}
}

func (r *listingReader) readXattrs(f *writable.Inode) {
	for left := r.Unsigned(maxXattrs, "the number of extended attributes"); left > 0 && r.Err == nil; left-- {
		name, value := r.Text(unix.NAME_MAX, "the length of a name"), r.Text(64<<10, "the size of an extended attribute")
		f.Xattrs, r.xattrs = append(f.Xattrs, index.Xattr{Name: name, Value: value}), r.xattrs+1
		r.checkForeign(isStoredXattr(name), "an extended attribute is of a kind that is not stored")
		r.checkForeign(r.xattrs <= maxXattrs, "the number of extended attributes is past its limit")
	}
	sortXattrs(f)
}

func (r *listingReader) target() string {
	target := r.Text(unix.PathMax-1, "the length of a link's target")
	r.Check(target != "" && !strings.ContainsRune(target, 0), "a link's target is not valid")
	return target
}

func (r *listingReader) children(dir *writable.Inode, pathLength int) {
	dir.Links++
	before := ""
	const maxPresized = 1024 // the count is not to be trusted with more
	count := r.Unsigned(math.MaxUint32, "the number of names")
	dir.Children = make([]writable.Entry, 0, min(count, maxPresized))
	for left := count; left > 0 && r.Err == nil; left-- {
		child := r.entry(pathLength)
		name := child.Name
		isValid := name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
		r.Check(isValid && name > before, "a name is not valid, or out of order")
		dir.Children, before = append(dir.Children, child), name
		if child.IsDir() {
			dir.Links++
		}
	}
}

func (r *listingReader) content(f *writable.Inode) {
	size := func() int64 { return int64(r.Unsigned(uint64(writable.MaxFileSize-f.Size), "a size")) }
	for left := r.Unsigned(math.MaxUint32, "the number of extents"); left > 0 && r.Err == nil; left-- {
		f.Size += size()
		e := writable.Extent{Offset: f.Size, Size: size(), At: int64(r.Unsigned(math.MaxInt64>>1, "an offset"))}
		e.Pack = int32(r.Unsigned(uint64(len(r.nextChunk)), "the number of a pack")) + writable.Local
		if !isLocal(e) {
			e.Chunk = r.chunk(e.Pack)
		}
		f.Extents, f.Size, r.extents = append(f.Extents, e), e.End(), r.extents+1
		r.Check(e.Size > 0, "an extent is empty")
		r.checkForeign(!isLocal(e), "a pack is not listed")
		r.checkForeign(r.extents <= maxExtents, "the number of extents is past its limit")
	}
	f.Size += size()
}

func (r *listingReader) chunk(pack int32) int32 {
	chunk := r.nextChunk[pack] + r.Signed()
	r.Check(0 <= chunk && chunk < math.MaxInt32, "a file is not in its pack")
	r.nextChunk[pack] = chunk + 1
	return int32(chunk)
}
