package images

import (
	"context"
	"fmt"
	"io"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/profiles"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// InspectedMount is a RUN --mount=type=cache that a cache holds.
type InspectedMount struct {
	ID    string            `json:"id"`
	Start storedmount.Start `json:"start,omitzero"`
	// Files and Size describe the mount's contents as a step sees them.
	Files int   `json:"files"`
	Size  int64 `json:"size"`
	// StoredSize is the total size of Blobs, which holds the listing and then the packs.
	StoredSize int64           `json:"storedSize"`
	Blobs      []digest.Digest `json:"blobs"`
	// Used is when a step last opened the mount.
	Used time.Time `json:"used"`
}

// storedMounts returns a cache's mounts. It downloads only the table of mounts.
func storedMounts(ctx context.Context, layers []layer) (all []storedmount.Stored, _ error) {
	for _, l := range layers {
		if l.Annotations[manifests.CacheMountAnnotation] == storedmount.TableRole {
			mounts, err := storedmount.FetchTable(ctx, storedmount.BlobOf(l.Descriptor), sourcesIn(layers))
			if err != nil {
				return nil, err
			}
			all = append(all, mounts...)
		}
	}
	return all, nil
}

func sourcesIn(layers []layer) storedmount.Sources {
	return func(blob digest.Digest) fetch.Source {
		return layers[slices.IndexFunc(layers, func(l layer) bool { return l.Digest == blob })].source
	}
}

func inspectMounts(ctx context.Context, layers []layer) (found []InspectedMount, _ error) {
	mounts, err := storedMounts(ctx, layers)
	for _, stored := range mounts {
		mount := InspectedMount{ID: stored.AsTyped(), Start: stored.Start, Files: stored.Files, Size: stored.Size}
		mount.Used = stored.Used
		for _, blob := range stored.Blobs() {
			mount.Blobs, mount.StoredSize = append(mount.Blobs, blob.Digest), mount.StoredSize+blob.Size
		}
		found = append(found, mount)
	}
	return found, err
}

// Mount is the files of one cache mount, as a step sees them. Symlinks in paths are not followed, because they may
// lead anywhere in a step's root.
type Mount struct {
	tree    *storedmount.Tree
	sources storedmount.Sources
}

// OpenMount fetches the listing of the cache mount with the given ID or target. If several have it, "ID#2" names
// the second. Of several copies of one mount, the latest comes first.
func OpenMount(ctx context.Context, location, name string) (*Mount, error) {
	source, err := list(ctx, location, "")
	if err != nil {
		return nil, err
	}
	return openMount(ctx, source.layers, name)
}

func openMount(ctx context.Context, layers []layer, name string) (*Mount, error) {
	all, err := storedMounts(ctx, layers)
	if err != nil {
		return nil, err
	}
	stored, err := chooseMount(all, name)
	if err != nil {
		return nil, err
	}
	for _, blob := range stored.Blobs() {
		if !slices.ContainsFunc(layers, func(l layer) bool { return l.Digest == blob.Digest }) {
			return nil, fmt.Errorf("cache mount %s: the cache lacks blob %s", stored.Name, blob.Digest)
		}
	}
	m := &Mount{sources: sourcesIn(layers)}
	listing, err := stored.FetchListing(ctx, m.sources)
	if err == nil {
		m.tree, err = stored.Tree(listing)
	}
	if err != nil {
		return nil, fmt.Errorf("cache mount %s: %w", stored.Name, err)
	}
	if start := m.find(stored.Start.Directory); start != nil { // steps see only that directory
		m.tree.Root = start
	}
	return m, nil
}

func chooseMount(all []storedmount.Stored, name string) (storedmount.Stored, error) {
	var choices []string
	var matches []storedmount.Stored
	counts := map[string]int{}
	isID := slices.ContainsFunc(all, func(stored storedmount.Stored) bool { return stored.AsTyped() == name })
	for _, stored := range all {
		counts[stored.AsTyped()]++
		numbered := fmt.Sprintf("%s#%d", stored.AsTyped(), counts[stored.AsTyped()])
		isOlderCopy := slices.ContainsFunc(matches, func(latest storedmount.Stored) bool { return latest.Name == stored.Name })
		if name == numbered {
			return stored, nil
		} else if !isOlderCopy && (name == stored.AsTyped() || !isID && slices.Contains(stored.Targets, path.Clean(name))) {
			matches, choices = append(matches, stored), append(choices, fmt.Sprintf("%.200q for %s", numbered, stored.Name))
		}
	}
	switch len(matches) {
	case 0:
		return storedmount.Stored{}, fmt.Errorf("there is no cache mount %q: `lazylayerd inspect` lists the mounts", name)
	case 1:
		return matches[0], nil
	}
	return storedmount.Stored{}, fmt.Errorf("%q names several cache mounts; use %s", name, strings.Join(choices, ", or "))
}

func (m *Mount) find(name string) *writable.Inode {
	f := m.tree.Root
	for part := range strings.FieldsFuncSeq(path.Clean("/"+name), func(r rune) bool { return r == '/' }) {
		at, isThere := slices.BinarySearchFunc(f.Children, part, storedmount.CompareName)
		if !isThere {
			return nil
		}
		f = f.Children[at].Inode
	}
	return f
}

// List is like [fs.Tree.List].
func (m *Mount) List(name string) (files []fs.File, _ error) {
	found := m.find(name)
	if found == nil {
		return nil, fmt.Errorf("%q: %w", name, unix.ENOENT)
	}
	entries := found.Children
	if !found.IsDir() {
		entries = []writable.Entry{{Name: path.Base(name), Inode: found}}
	}
	for _, e := range entries {
		const lastSecond = 253402300799 // of the year 9999, where JSON's times end
		modified := time.Unix(min(max(e.Modified.Seconds, math.MinInt32), lastSecond), int64(e.Modified.Nanos))
		files = append(files, fs.File{
			Name: e.Name, Mode: e.Mode, UID: e.UID, GID: e.GID, Size: e.Size, ModTime: modified, Target: e.Target,
		})
	}
	return files, nil
}

// Copy writes a regular file's content to dest.
func (m *Mount) Copy(ctx context.Context, dest io.Writer, name string) error {
	switch f := m.find(name); {
	case f == nil:
		return fmt.Errorf("%q: %w", name, unix.ENOENT)
	case f.Type() != unix.S_IFREG:
		return fmt.Errorf("%q is not a regular file", name)
	default:
		return m.tree.Copy(ctx, dest, f, m.sources)
	}
}

// files lists the mount's regular files, and reports whether a build has recorded what it read.
func (m *Mount) files(ctx context.Context) (files []Room, hasReads bool, _ error) {
	chunks, err := m.tree.Chunks(ctx, m.sources)
	if err != nil {
		return nil, false, err
	}
	waves := make([][]byte, len(chunks))
	for i, pack := range m.tree.Packs {
		waves[i], _ = profiles.Decode(pack.Profile, len(chunks[i])) // a build ignores a damaged profile too
		hasReads = hasReads || waves[i] != nil
	}
	for name, f := range m.tree.Root.Files() {
		file := Room{Path: path.Join("/", name), Files: 1, Size: storedmount.SizeOf(f)}
		for _, e := range f.Extents {
			chunk := chunks[e.Pack][e.Chunk]
			stored := int64(chunk.BlobLength) * e.Size / int64(chunk.Size)
			file.StoredSize += stored
			if hasReads && (waves[e.Pack] == nil || waves[e.Pack][e.Chunk] == 0) {
				file.UnreadSize += stored
			}
		}
		if f.Type() == unix.S_IFREG {
			files = append(files, file)
		}
	}
	return files, hasReads, nil
}
