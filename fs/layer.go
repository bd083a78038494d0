package fs

import (
	"context"
	"fmt"
	"sort"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// Layer is a blob with its verified index.
type Layer struct {
	name   string
	index  *index.Index
	chunks *fetch.Reader
}

// OpenLayer fetches and verifies a blob's index, and nothing else. Errors,
// those of later reads included, call the layer by name.
func OpenLayer(ctx context.Context, name string, source fetch.Source, ref index.Ref, cache *fetch.Cache) (*Layer, error) {
	verified, err := index.Open(fetch.ReaderAt(ctx, source), ref)
	if err != nil {
		return nil, fmt.Errorf("layer %s: %w", name, err)
	}
	return &Layer{name: name, index: verified, chunks: fetch.NewReader(source, layout(verified.Chunks), cache)}, nil
}

// Ref is what the layer was opened with, but with the true size of its tail.
func (l *Layer) Ref() index.Ref { return l.index.Ref }

// Close stops the layer's requests.
func (l *Layer) Close() error { return l.chunks.Close() }

// layout shows an index's chunks to fetch, which does not know the format.
type layout []index.Chunk

func (l layout) Len() int { return len(l) }

func (l layout) Chunk(i int) fetch.Chunk {
	c := &l[i]
	return fetch.Chunk{BlobOffset: c.BlobOffset, BlobLength: int64(c.BlobLength), Size: int(c.Size), SHA256: c.SHA256}
}

func (l layout) Decode(i int, encoded, scratch []byte) ([]byte, error) {
	return l[i].Decode(encoded, scratch)
}

// content is where a regular file's bytes are.
type content struct {
	layer *Layer
	entry *index.Entry
}

// readAt fills dest, up to the end of the file.
func (c content) readAt(ctx context.Context, dest []byte, fileOffset int64) (int, error) {
	if fileOffset >= c.entry.Size {
		return 0, nil
	}
	first := int(c.entry.FirstChunk)
	chunks := c.layer.index.Chunks[first:c.entry.EndChunk]
	filled := 0
	i := sort.Search(len(chunks), func(i int) bool { return chunks[i].FileOffset > fileOffset }) - 1
	for ; i < len(chunks) && filled < len(dest); i++ {
		chunkOffset := fileOffset + int64(filled) - chunks[i].FileOffset
		n, err := c.layer.chunks.ReadChunk(ctx, first+i, dest[filled:], int(chunkOffset))
		if err != nil {
			return 0, fmt.Errorf("layer %s: file %q: %w", c.layer.name, c.entry.Name, err)
		}
		filled += n
	}
	return filled, nil
}
