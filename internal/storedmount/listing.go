package storedmount

import (
	"archive/tar"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/util/varints"
)

// Limits of the format.
const (
	listingVersion  = 1
	maxNames        = 2 << 20
	maxXattrs       = 2 << 20 // in a listing
	maxPathLength   = 3072    // leaves room for the path of the directory to extract into
	maxListingBytes = 256 << 20
	maxFileSize     = 1 << 40
)

// NewListing returns the blob that lists a tree, and its bytes. All of the tree's contents must be in packs. The blob
// also holds recordedInputs, if there are any.
func NewListing(root *File, packs []Pack, recordedInputs []byte) (Blob, []byte, error) {
	documents := []document{{"listing", encodeListing(root, packs)}}
	if size := len(documents[0].text); size > maxListingBytes/2 {
		return Blob{}, nil, fmt.Errorf("its listing has %d bytes, and the limit is %d", size, maxListingBytes/2)
	} else if len(recordedInputs) > 0 {
		documents = append(documents, document{"inputs", recordedInputs})
	}
	return newDocuments(documents...)
}

// Inputs returns the record of inputs in the blob of the mount's listing. The record is empty if the blob has none.
func (s Stored) Inputs(blob []byte) *inputs.Record {
	text, _ := openDocument(1, s.Listing, blob, inputs.MaxEncodedSize)
	return inputs.Decode(text)
}

func encodeListing(root *File, packs []Pack) []byte {
	w := listingWriter{text: []byte{listingVersion}, packs: packs, links: map[uint32]uint64{0: 0}, next: make([]int, len(packs))}
	w.file(root)
	return w.text
}

type listingWriter struct {
	text    []byte
	packs   []Pack
	links   map[uint32]uint64 // hard links, renumbered in the order in which they are seen
	modTime int64             // of the previous row
	next    []int             // for each pack, the file number after the last one written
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

func (w *listingWriter) file(f *File) {
	w.string(f.Name)
	w.numbers(uint64(f.Type), uint64(f.Mode), uint64(f.UID), uint64(f.GID))
	w.signed(f.ModTime - w.modTime)
	w.signed(f.AccessTime - f.ModTime)
	w.modTime = f.ModTime
	w.numbers(uint64(len(f.Xattrs)))
	for _, xattr := range f.Xattrs {
		w.string(xattr.Name)
		w.string(xattr.Value)
	}
	switch f.Type {
	case tar.TypeDir:
		w.numbers(uint64(len(f.Children)))
		for _, child := range f.Children {
			w.file(child)
		}
	case tar.TypeSymlink:
		w.string(f.LinkName)
	case tar.TypeReg:
		if _, ok := w.links[f.Link]; !ok {
			w.links[f.Link] = uint64(len(w.links))
		}
		if w.numbers(w.links[f.Link], uint64(f.Size)); f.hasContent() {
			pack := slices.IndexFunc(w.packs, func(p Pack) bool { return p.Digest == f.Place.Pack })
			w.numbers(uint64(pack))
			w.signed(int64(f.Place.Number - w.next[pack]))
			w.next[pack] = f.Place.Number + 1
		}
	}
}

// Tree verifies and decodes the blob of the mount's listing. No name in the result can escape its directory.
func (s Stored) Tree(blob []byte) (*File, error) {
	text, err := openDocument(0, s.Listing, blob, maxListingBytes)
	if err != nil {
		return nil, fmt.Errorf("its listing: %w", err)
	}
	return decodeListing(text, s.Packs)
}

func decodeListing(text []byte, packs []Pack) (*File, error) {
	r := listingReader{Reader: varints.Reader{Rest: text}, packs: packs, next: make([]int, len(packs))}
	if version := r.Unsigned(math.MaxUint8, "its version"); r.Err == nil && version != listingVersion {
		return nil, fmt.Errorf("this release does not know version %d of a listing", version)
	}
	root := r.file(0)
	r.Check(root.Name == "" && root.isDirectory() && len(r.Rest) == 0, "it is not one directory")
	if r.Err != nil {
		return nil, fmt.Errorf("its listing is %w: %w", index.ErrCorrupt, r.Err)
	}
	return root, nil
}

type listingReader struct {
	varints.Reader
	packs         []Pack
	names, xattrs int
	links         uint64
	modTime       int64
	next          []int
}

func (r *listingReader) file(parentLength int) *File {
	f := &File{}
	r.names++
	f.Name = r.Text(unix.NAME_MAX, "the length of a name")
	r.Check(r.names <= maxNames+1, "the number of names is past its limit")
	r.Check(parentLength+len(f.Name) <= maxPathLength+1, "the length of a path is past its limit")
	f.Type, f.Mode = byte(r.Unsigned(math.MaxUint8, "a type")), uint32(r.Unsigned(0o7777, "a mode"))
	f.UID, f.GID = uint32(r.Unsigned(math.MaxUint32-1, "a user")), uint32(r.Unsigned(math.MaxUint32-1, "a group"))
	r.modTime += r.Signed()
	f.ModTime, f.AccessTime = r.modTime, r.modTime+r.Signed()
	for left := r.Unsigned(uint64(maxXattrs-r.xattrs), "the number of extended attributes"); left > 0 && r.Err == nil; left-- {
		name, value := r.Text(unix.NAME_MAX, "the length of a name"), r.Text(64<<10, "the size of an extended attribute")
		r.Check(isStoredXattr(name), "an extended attribute is of a kind that is not stored")
		f.Xattrs, r.xattrs = append(f.Xattrs, index.Xattr{Name: name, Value: value}), r.xattrs+1
	}
	switch f.Type {
	case tar.TypeDir:
		r.children(f, parentLength+len(f.Name)+1)
	case tar.TypeSymlink:
		f.LinkName = r.Text(unix.PathMax-1, "the length of a link's target")
		r.Check(f.LinkName != "" && !strings.ContainsRune(f.LinkName, 0), "a link's target is not valid")
	case tar.TypeReg:
		r.content(f)
	default:
		r.Check(f.Type == tar.TypeFifo, "a type is not known")
	}
	return f
}

func (r *listingReader) children(dir *File, pathLength int) {
	before := ""
	for left := r.Unsigned(maxNames, "the number of names"); left > 0 && r.Err == nil; left-- {
		child := r.file(pathLength)
		name := child.Name
		isValid := name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
		r.Check(isValid && name > before, "a name is not valid, or out of order")
		dir.Children, before = append(dir.Children, child), name
	}
}

func (r *listingReader) content(f *File) {
	link := r.Unsigned(r.links+1, "the number of a hard link")
	f.Link, r.links = uint32(link), max(r.links, link)
	f.Size = int64(r.Unsigned(maxFileSize, "a size"))
	if !f.hasContent() {
		return
	}
	pack := int(r.Unsigned(maxPacks, "the number of a pack"))
	if r.Check(pack < len(r.packs), "a pack is not listed"); r.Err == nil {
		f.Place = Place{r.packs[pack].Digest, r.next[pack] + int(r.Signed())}
		r.next[pack] = f.Place.Number + 1
		r.Check(f.Place.Number >= 0, "a file is not in its pack")
	}
}
