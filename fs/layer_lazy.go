package fs

import (
	"context"
	"fmt"
	"sort"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// decodeLead is how many chunks of a large file are decoded ahead of the reader.
const decodeLead = 2

// Chunks gives access to a lazy layer's index and chunks.
type Chunks struct {
	Index *index.Index
	*fetch.Reader
}

// OpenLayer fetches and verifies a blob's index, and nothing else. name identifies the layer in errors,
// including those of later reads.
func OpenLayer(ctx context.Context, name string, source fetch.Source, ref index.Ref, cache *fetch.Cache) (*Layer, error) {
	verified, err := index.OpenAny(fetch.ReaderAt(ctx, source), ref)
	if err != nil {
		return nil, fmt.Errorf("layer %s: %w", name, err)
	}
	return &Layer{name, verified.Entries, &Chunks{verified, fetch.NewReader(name, source, layout(verified.Chunks), cache)}}, nil
}

// Chunks returns the layer's chunks, or nil if the layer did not come from [OpenLayer].
func (l *Layer) Chunks() *Chunks {
	chunks, _ := l.files.(*Chunks)
	return chunks
}

// DropEntries frees the memory of a lazy layer's entries. Only its chunks may be used afterwards.
func (l *Layer) DropEntries() { l.entries, l.Chunks().Index.Entries = nil, nil }

func (c *Chunks) fill(dest []byte, entry *index.Entry, fileOffset int64, warming bool) error {
	read := c.ReadChunk
	if warming {
		read = c.WarmChunk
	}
	first := int(entry.FirstChunk)
	chunks := c.Index.Chunks[first:entry.EndChunk]
	i := sort.Search(len(chunks), func(i int) bool { return chunks[i].FileOffset+int64(chunks[i].Size) > fileOffset })
	for ; len(dest) > 0; i++ {
		if i == len(chunks) || chunks[i].FileOffset-fileOffset >= int64(len(dest)) {
			clear(dest)
			break
		}
		if zeros := chunks[i].FileOffset - fileOffset; zeros > 0 {
			clear(dest[:zeros])
			dest, fileOffset = dest[zeros:], fileOffset+zeros
		}
		// Decode ahead if the read begins at the start of a chunk. Sequential reads usually do, and page faults
		// rarely do.
		if ahead := i + decodeLead; fileOffset == chunks[i].FileOffset && ahead < len(chunks) && !warming {
			c.DecodeAhead(first + ahead)
		}
		n, err := read(context.Background(), first+i, dest, int(entry.ChunkOffset)+int(fileOffset-chunks[i].FileOffset))
		if err != nil {
			return err
		}
		dest, fileOffset = dest[n:], fileOffset+int64(n)
	}
	return nil
}

// layout adapts an index's chunks to fetch.Layout, because package fetch does not know the layer format.
type layout []index.Chunk

func (l layout) Len() int { return len(l) }

func (l layout) Chunk(i int) fetch.Chunk {
	c := &l[i]
	return fetch.Chunk{BlobOffset: c.BlobOffset, BlobLength: int64(c.BlobLength), Size: int(c.Size), SHA256: c.SHA256}
}

func (l layout) Decode(i int, encoded, scratch []byte) ([]byte, error) {
	return l[i].Decode(encoded, scratch)
}
