package fs

import "golang.org/x/sys/unix"

// maxPrefetchedFileSize keeps a guess from turning into a large download.
const maxPrefetchedFileSize = 4 << 20

// Prefetch starts fetching all the files at the given paths, and returns without waiting. Paths are resolved as
// in a container whose root is this tree stacked on its parents. Missing and large files are skipped.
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
