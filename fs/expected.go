package fs

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// MaxWarmedSize is the most that the kernel reads of a file in one request.
	MaxWarmedSize = 128 << 10
	// witnessEvery leaves some files for the step itself to read. The others are
	// in the page cache by then, so only these show whether the profile still holds.
	witnessEvery = 16
)

// Expected is a regular file that a replayed profile lists.
type Expected struct {
	// Layer is its place among the trees, and Path has no symlinks.
	Layer int
	Path  string
	// Read says whether [MountOptions.IsWarmer] should read it.
	Read bool

	chunk int32
	wave  byte
}

// ExpectedFiles returns those of a chain's trees, in about the order of their use.
func ExpectedFiles(trees []*Tree) (files []Expected) {
	for i, tree := range trees {
		if tree.layer == nil || tree.layer.Chunks() == nil {
			continue
		}
		own := tree.expected(i, tree.layer.Chunks().Waves())
		slices.SortFunc(own, func(a, b Expected) int { return cmp.Compare(a.chunk, b.chunk) })
		for i, witness := 0, 0; i < len(own); i++ {
			if i == witness {
				own[i].Read, witness = false, i+1+rand.N(2*witnessEvery-1)
			}
		}
		files = append(files, own...)
	}
	slices.SortStableFunc(files, func(a, b Expected) int { return cmp.Compare(a.wave, b.wave) })
	return files
}

func (t *Tree) expected(layer int, waves []byte) (files []Expected) {
	if !slices.ContainsFunc(waves, func(wave byte) bool { return wave != 0 }) {
		return nil
	}
	var visit func(dir *node, path string)
	visit = func(dir *node, path string) {
		for name, c := range dir.dir.children {
			switch n, entry := c.node, c.node.content.entry; {
			case n.dir != nil:
				visit(n, path+name+"/")
			case n.is(unix.S_IFREG) && n.content.layer == t.layer && entry.Size > 0 && waves[entry.FirstChunk] != 0:
				files = append(files, Expected{layer, path + name, entry.Size <= MaxWarmedSize, entry.FirstChunk, waves[entry.FirstChunk]})
			}
		}
	}
	visit(t.root, "")
	return files
}

// warm is readAt for a file that [ExpectedFiles] has said to read.
func (c content) warm(ctx context.Context, dest []byte, fileOffset int64) (int, error) {
	chunks := c.layer.Chunks()
	if chunks == nil || c.entry.EndChunk != c.entry.FirstChunk+1 {
		return 0, errors.ErrUnsupported
	}
	data, err := chunks.Warm(ctx, int(c.entry.FirstChunk))
	return copy(dest, data[min(fileOffset, int64(len(data))):]), err
}
