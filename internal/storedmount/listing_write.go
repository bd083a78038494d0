package storedmount

import (
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
)

// prepareToStore drops the attributes that are not stored, and refuses a tree that no listing in a cache may hold.
func (t *Tree) prepareToStore() error {
	names := 0
	for path, f := range t.Root.All() {
		names++
		f.Xattrs = slices.DeleteFunc(f.Xattrs, func(x index.Xattr) bool { return !isStoredXattr(x.Name) })
		switch {
		case names > maxNames+1:
			return errTooManyNames
		case len(path) > maxPathLength:
			return errLongPath
		case isDevice(f):
			return fmt.Errorf("it holds the device %q, which cannot be stored", "/"+path)
		}
	}
	return nil
}

// isDevice is false for the device 0:0, which is overlayfs's mark for a deleted file and gives access to nothing.
func isDevice(f *writable.Inode) bool {
	return f.Type() == unix.S_IFBLK || f.Type() == unix.S_IFCHR && f.Device != 0
}

// newListing returns the blob that lists a tree, and its bytes. All of the tree's contents must be in packs. The blob
// also holds recordedInputs, if there are any.
func newListing(root *writable.Inode, recordedInputs []byte) (Blob, []byte, error) {
	documents := []document{{"listing", Encode(root)}}
	if size := len(documents[0].text); size > maxListingBytes {
		return Blob{}, nil, fmt.Errorf("its listing has %d bytes, and the limit is %d", size, maxListingBytes)
	} else if len(recordedInputs) > 0 {
		documents = append(documents, document{"inputs", recordedInputs})
	}
	return newDocuments(documents...)
}

// Encode returns the text of a listing.
func Encode(root *writable.Inode) []byte {
	w := listingWriter{text: []byte{listingVersion}, linked: map[*writable.Inode]uint64{}, nextChunk: map[int32]int32{}}
	w.entry(writable.Entry{Inode: root})
	return w.text
}

type listingWriter struct {
	text      []byte
	linked    map[*writable.Inode]uint64 // numbered in the order in which they are seen
	previous  writable.Inode             // of the previous row
	nextChunk map[int32]int32            // for each pack, the chunk after the last one written
}

func (w *listingWriter) numbers(all ...uint64) {
	for _, n := range all {
		w.text = binary.AppendUvarint(w.text, n)
	}
}

func (w *listingWriter) signed(n int64) { w.text = binary.AppendVarint(w.text, n) }

func (w *listingWriter) string(s string) {
	w.numbers(uint64(len(s)))
	w.text = append(w.text, s...)
}

func (w *listingWriter) time(t, base writable.Time) {
	w.signed(t.Seconds - base.Seconds)
	w.signed(int64(t.Nanos) - int64(base.Nanos))
}

func (w *listingWriter) entry(e writable.Entry) {
	w.string(e.Name)
	if number, isSeen := w.linked[e.Inode]; isSeen {
		w.numbers(anotherName, number)
		return
	}
	kind := uint64(e.Mode) << 1
	if e.Links > 1 && !e.IsDir() {
		kind |= hasOtherNames
		w.linked[e.Inode] = uint64(len(w.linked))
	}
	w.numbers(kind, uint64(e.UID), uint64(e.GID))
	w.signed(int64(e.Number - w.previous.Number))
	w.time(e.Modified, w.previous.Modified)
	w.time(e.Accessed, e.Modified)
	w.time(e.Changed, e.Modified)
	w.signed(e.Used - w.previous.Used)
	w.previous = *e.Inode
	w.numbers(uint64(len(e.Xattrs)))
	for _, xattr := range e.Xattrs {
		w.string(xattr.Name)
		w.string(xattr.Value)
	}
	switch e.Type() {
	case unix.S_IFDIR:
		w.numbers(uint64(len(e.Children)))
		for _, child := range e.Children {
			w.entry(child)
		}
	case unix.S_IFLNK:
		w.string(e.Target)
	case unix.S_IFCHR, unix.S_IFBLK:
		w.numbers(uint64(e.Device))
	case unix.S_IFREG:
		w.content(e.Inode)
	}
}

func (w *listingWriter) content(f *writable.Inode) {
	w.numbers(uint64(len(f.Extents)))
	var end int64
	for _, e := range f.Extents {
		w.numbers(uint64(e.Offset-end), uint64(e.Size), uint64(e.At), uint64(e.Pack-writable.Local))
		if !isLocal(e) {
			w.signed(int64(e.Chunk - w.nextChunk[e.Pack]))
			w.nextChunk[e.Pack] = e.Chunk + 1
		}
		end = e.End()
	}
	w.numbers(uint64(f.Size - end))
}
