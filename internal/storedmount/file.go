// Package storedmount stores a directory so that it can be mounted at once, and so that storing it again costs
// only what has changed.
//
// A [Stored] mount has one listing, with every name and attribute, and a few packs, with the contents. A pack
// never changes, so a file that is only touched, renamed or removed costs nothing but a new listing.
// docs/format.md describes the format.
//
// Everything read here comes from whoever can write to a cache. It is verified, but not trusted.
package storedmount

import (
	"archive/tar"
	"iter"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/overlayfs"
)

// File is an entry of any type in a cache mount's tree.
type File struct {
	// Entry has only the last component of the path as its name, and no chunks. The root's name is empty.
	index.Entry
	// Children are sorted by name.
	Children []*File
	// Link is the same for all hard links to one regular file. It may be zero if the file has only one name.
	Link uint32
	// Place is where a regular file's content is stored. It is zero if the file is empty or not stored yet.
	Place Place

	// changeTime is zero unless Scan has found the file on disk.
	changeTime int64
	// local is nil unless the file is also a regular one.
	local *localFile
}

// Place identifies one of the files in a pack.
type Place struct {
	Pack   digest.Digest
	Number int
}

// Directory returns an empty directory.
func Directory(name string, mode, uid, gid uint32) *File {
	return &File{Entry: index.Entry{Type: tar.TypeDir, Name: name, Mode: mode, UID: uid, GID: gid}}
}

func (f *File) isDirectory() bool { return f.Type == tar.TypeDir }

func (f *File) hasContent() bool { return f.Type == tar.TypeReg && f.Size > 0 }

func (f *File) lastUse() int64 { return max(f.ModTime, f.AccessTime) }

// All yields f and every file below it, with their paths, parents first. The path of f is ".".
func (f *File) All() iter.Seq2[string, *File] {
	return func(yield func(string, *File) bool) { _ = yield(".", f) && f.yieldChildren("", yield) }
}

func (f *File) yieldChildren(prefix string, yield func(string, *File) bool) bool {
	for _, child := range f.Children {
		path := prefix + child.Name
		if !yield(path, child) || len(child.Children) > 0 && !child.yieldChildren(path+"/", yield) {
			return false
		}
	}
	return true
}

// withContent lists the regular files that are not empty.
func (f *File) withContent() (files []*File) {
	for _, file := range f.All() {
		if file.hasContent() {
			files = append(files, file)
		}
	}
	return files
}

// Usage counts all names but the root, and adds up the sizes of the files.
func (f *File) Usage() (names int, size int64) {
	links := map[uint32]bool{}
	for _, file := range f.All() {
		names++
		if file.Link == 0 || !links[file.Link] {
			size, links[file.Link] = size+file.Size, true
		}
	}
	return names - 1, size
}

// HasOverlayXattrs reports whether the tree has attributes that overlayfs would act on. An overlay cannot show
// such a tree unchanged.
func (f *File) HasOverlayXattrs() bool {
	return slices.ContainsFunc(f.Children, (*File).HasOverlayXattrs) || slices.ContainsFunc(f.Xattrs, func(x index.Xattr) bool {
		return strings.HasPrefix(x.Name, overlayfs.UserPrefix) || strings.HasPrefix(x.Name, overlayfs.TrustedPrefix)
	})
}
