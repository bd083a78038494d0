package fs

import (
	"path"

	"golang.org/x/sys/unix"
)

// maxPrefetchedFileSize keeps a guess from turning into a large download.
const maxPrefetchedFileSize = 4 << 20

// Prefetch starts fetching the files at the given paths, all at once, and
// returns. Paths are resolved as in a container whose root is this tree over
// its parents. Missing and large files are passed over.
func (t *Tree) Prefetch(paths []string) {
	wanted := map[*Layer][]int{}
	for _, name := range paths {
		n := t.find(name)
		if n == nil || !n.is(unix.S_IFREG) || n.content.entry.Size > maxPrefetchedFileSize {
			continue
		}
		for i := n.content.entry.FirstChunk; i < n.content.entry.EndChunk; i++ {
			wanted[n.content.layer] = append(wanted[n.content.layer], int(i))
		}
	}
	for layer, chunks := range wanted {
		layer.Chunks().Prefetch(chunks)
	}
}

// find resolves a path in the merged view, following symlinks.
func (t *Tree) find(name string) *node {
	const maxLinks = 40
	ancestors := []*node{t.root}
	pending := components(name)
	for links := 0; len(pending) > 0; {
		current, part := ancestors[len(ancestors)-1], pending[0]
		pending = pending[1:]
		if current.dir == nil {
			return nil
		}
		switch n := lookup(current, part); {
		case part == ".":
		case part == "..":
			ancestors = ancestors[:max(1, len(ancestors)-1)]
		case n == nil || links > maxLinks:
			return nil
		case n.is(unix.S_IFLNK):
			links++
			pending = append(components(n.target), pending...)
			if path.IsAbs(n.target) {
				ancestors = ancestors[:1]
			}
		default:
			ancestors = append(ancestors, n)
		}
	}
	return ancestors[len(ancestors)-1]
}
