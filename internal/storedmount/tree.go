// Package storedmount stores a directory so that it can be mounted at once, and so that storing it again costs
// only what has changed.
//
// A [Stored] mount has one listing, with every name and attribute, and packs, with the contents. A pack never
// changes, so a file that is only touched, renamed or removed costs nothing but a new listing.
// docs/format.md describes the format.
//
// Everything read here comes from whoever can write to a cache. It is verified, but not trusted.
package storedmount

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
)

// Tree is the files of a mount, and where their contents are.
type Tree struct {
	Root *writable.Inode
	// Packs has the pack for each [writable.Extent.Pack].
	Packs []Pack
	// Local holds the local extents of a lazy mount.
	Local io.ReaderAt

	// OpenChunks, if set, returns the verified chunks of a pack that is open elsewhere, or nil.
	OpenChunks func(Pack) []index.Chunk

	// dir is set for a tree from [Scan]. A file's local extents are then in the file on disk.
	dir string
	// births has the time at which each scanned file was created, in Unix nanoseconds, if the filesystem tells.
	births []int64
	// isByEntry is set for version 1 of a listing, until [Tree.Resolve]. A file then has one extent, whose Chunk is
	// the number of the pack's entry.
	isByEntry bool
}

// Usage counts all names but the root, and adds up the files' bytes. Holes do not count.
func (t *Tree) Usage() (names int, size int64) {
	for f := range t.Root.Inodes() {
		names, size = names+len(f.Children), size+SizeOf(f)
	}
	return names, size
}

// Owners yields the user and the group of each file.
func (t *Tree) Owners() iter.Seq2[uint32, uint32] {
	return func(yield func(uid, gid uint32) bool) {
		for f := range t.Root.Inodes() {
			if !yield(f.UID, f.GID) {
				return
			}
		}
	}
}

// SizeOf returns a file's size without its holes.
func SizeOf(f *writable.Inode) (size int64) {
	for _, e := range f.Extents {
		size += e.Size
	}
	return size
}

func isLocal(e writable.Extent) bool { return e.Pack == writable.Local }

func isStored(e writable.Extent) bool { return e.Pack != writable.Local }

var errNotInPack = fmt.Errorf("its listing is %w: a pack lacks a file, or has it in another size", index.ErrCorrupt)

// Resolve checks the tree against the chunks of its packs. It skips a pack whose chunks are nil.
func (t *Tree) Resolve(chunks [][]index.Chunk) error {
	if t.isByEntry {
		if err := t.splitByChunk(chunks); err != nil {
			return err
		}
	}
	for f := range t.Root.Inodes() {
		for _, e := range f.Extents {
			if isLocal(e) || chunks[e.Pack] == nil {
				continue
			}
			if all := chunks[e.Pack]; int(e.Chunk) >= len(all) || e.At+e.Size > int64(all[e.Chunk].Size) {
				return errNotInPack
			}
		}
	}
	return nil
}

func (t *Tree) splitByChunk(chunks [][]index.Chunk) error {
	firstChunks := make([][]int32, len(chunks)) // of each entry
	for pack, all := range chunks {
		for i := range all {
			if all[i].FileOffset == 0 {
				firstChunks[pack] = append(firstChunks[pack], int32(i))
			}
		}
		firstChunks[pack] = append(firstChunks[pack], int32(len(all)))
	}
	for f := range t.Root.Inodes() {
		if len(f.Extents) == 0 || isLocal(f.Extents[0]) || chunks[f.Extents[0].Pack] == nil {
			continue
		}
		pack, entry := f.Extents[0].Pack, int(f.Extents[0].Chunk)
		if entry+1 >= len(firstChunks[pack]) {
			return errNotInPack
		}
		f.Extents = f.Extents[:0]
		var offset int64
		for i := firstChunks[pack][entry]; i < firstChunks[pack][entry+1]; i++ {
			size := int64(chunks[pack][i].Size)
			f.Extents = append(f.Extents, writable.Extent{Offset: offset, Size: size, Pack: pack, Chunk: i})
			offset += size
		}
		if offset != f.Size {
			return errNotInPack
		}
	}
	t.isByEntry = false
	return nil
}

// errChanged means that a step has changed a file on disk since the scan.
var errChanged = errors.New("a step has changed it meanwhile")

// readLocal passes a file's local bytes to each, in pieces that end where the chunks of a whole file would. So a file
// that is written again with the same content gives the same pieces. buffer must hold a chunk.
func (t *Tree) readLocal(path string, f *writable.Inode, buffer []byte, each func(offset int64, piece []byte) error) error {
	if t.dir == "" {
		return readPieces(t.Local, f.Extents, buffer, each)
	}
	file, err := openWithoutAtime(filepath.Join(t.dir, path))
	if isReplaced(err) {
		return errChanged
	} else if err != nil {
		return err
	}
	defer file.Close()
	if !hasStamp(file, stampOf(f)) {
		return errChanged
	}
	err = readPieces(file, f.Extents, buffer, each)
	if !hasStamp(file, stampOf(f)) {
		return errChanged
	}
	return err
}

func readPieces(from io.ReaderAt, extents []writable.Extent, buffer []byte, each func(int64, []byte) error) error {
	piece := buffer[:0]
	for i, e := range extents {
		continues := i+1 < len(extents) && isLocal(extents[i+1]) && extents[i+1].Offset == e.End()
		for offset := e.Offset; isLocal(e) && offset < e.End(); {
			size := min(e.End()-offset, index.ChunkSize-offset%index.ChunkSize)
			piece = piece[:len(piece)+int(size)]
			if _, err := from.ReadAt(piece[len(piece)-int(size):], e.At+offset-e.Offset); err != nil {
				return err
			}
			offset += size
			if offset%index.ChunkSize == 0 || !continues {
				if err := each(offset-int64(len(piece)), piece); err != nil {
					return err
				}
				piece = buffer[:0]
			}
		}
	}
	return nil
}

// isReplaced reports whether an error means that a path no longer leads to the kind of file that it did.
func isReplaced(err error) bool {
	return errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) ||
		errors.Is(err, unix.ENXIO)
}

// remove takes the names out of the tree for which isUnwanted is true. It returns how many of them, and of the names
// below them, are no directories.
func (t *Tree) remove(isUnwanted func(path string, f *writable.Inode) bool) (removed int) {
	var visit func(prefix string, dir *writable.Inode)
	visit = func(prefix string, dir *writable.Inode) {
		dir.Children = slices.DeleteFunc(dir.Children, func(child writable.Entry) bool {
			if !isUnwanted(prefix+child.Name, child.Inode) {
				if child.IsDir() {
					visit(prefix+child.Name+"/", child.Inode)
				}
				return false
			}
			for f := range child.Inodes() {
				if !f.IsDir() {
					removed++
				}
			}
			return true
		})
	}
	visit("", t.Root)
	return removed
}
