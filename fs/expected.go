package fs

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"
)

// witnessEvery makes the warmer skip about one chunk in this many, so that the step reads it through FUSE. The
// step's reads of warmed chunks hit the page cache and are not visible, so only the skipped chunks show whether
// the access profile is still accurate.
const witnessEvery = 16

// Expected is a piece of a regular file that a step is likely to read, according to a replayed access profile.
type Expected struct {
	// Layer is the index of the file's tree among those passed to [ExpectedFiles]. Path contains no symlinks.
	Layer int
	Path  string
	// Offset and Size give the range that the warmer (see [MountOptions.IsWarmer]) should read. Size may be zero.
	Offset, Size int64

	chunk int32
	wave  byte
}

// ExpectedFiles returns the expected pieces of files in a chain's trees, roughly in the order of their use.
// It skips nil trees.
func ExpectedFiles(trees []*Tree) (files []Expected) {
	for i, tree := range trees {
		if tree != nil && tree.layer != nil {
			files = append(files, withWitnesses(tree.expected(i, tree.layer))...)
		}
	}
	slices.SortStableFunc(files, func(a, b Expected) int { return cmp.Compare(a.wave, b.wave) })
	return files
}

// withWitnesses sorts one layer's pieces, and empties those in about every sixteenth chunk.
func withWitnesses(pieces []Expected) []Expected {
	slices.SortFunc(pieces, func(a, b Expected) int { return cmp.Or(cmp.Compare(a.chunk, b.chunk), cmp.Compare(a.Path, b.Path)) })
	for i, untilWitness := 0, 0; i < len(pieces); i++ {
		if i > 0 && pieces[i].chunk != pieces[i-1].chunk {
			untilWitness--
		}
		if untilWitness < 0 {
			untilWitness = rand.N(2*witnessEvery - 1)
		}
		if untilWitness == 0 {
			pieces[i].Size = 0
		}
	}
	return pieces
}

func (t *Tree) expected(layer int, source *Layer) (files []Expected) {
	if source.Chunks() == nil {
		return nil
	}
	waveOf := source.Chunks().Waves()
	if !slices.ContainsFunc(waveOf, func(wave byte) bool { return wave != 0 }) {
		return nil
	}
	chunks := source.Chunks().Index.Chunks
	var visit func(dir *node, path string)
	visit = func(dir *node, path string) {
		for name, c := range dir.dir.children {
			switch n, entry := c.node, c.node.content.entry; {
			case n.dir != nil:
				visit(n, path+name+"/")
			case n.is(unix.S_IFREG) && n.content.layer == source:
				for i := entry.FirstChunk; i < entry.EndChunk; i++ {
					if waveOf[i] != 0 {
						size := min(int64(chunks[i].Size), entry.Size)
						files = append(files, Expected{layer, path + name, chunks[i].FileOffset, size, i, waveOf[i]})
					}
				}
			}
		}
	}
	visit(t.root, "")
	return files
}
