package fs

import (
	"fmt"
	"io"

	"github.com/lazylayer/lazylayer/index"
)

// Layer is a tar's entries, with verified access to their contents.
type Layer struct {
	name    string
	entries []index.Entry
	files   files
}

// files holds the contents of a layer's regular files.
type files interface {
	io.Closer
	// fill fills all of dest from the file. The range must lie within the file.
	fill(dest []byte, entry *index.Entry, fileOffset int64, warming bool) error
}

// Close stops the layer's requests, and releases its files.
func (l *Layer) Close() error { return l.files.Close() }

// content says where a regular file's bytes are stored.
type content struct {
	layer *Layer
	entry *index.Entry
}

// readAt fills dest, up to the end of the file.
func (c content) readAt(dest []byte, fileOffset int64, warming bool) (int, error) {
	if fileOffset >= c.entry.Size {
		return 0, nil
	}
	dest = dest[:min(int64(len(dest)), c.entry.Size-fileOffset)]
	if err := c.layer.files.fill(dest, c.entry, fileOffset, warming); err != nil {
		return 0, fmt.Errorf("layer %s: file %q: %w", c.layer.name, c.entry.Name, err)
	}
	return len(dest), nil
}

// isQuick reports whether reading the file takes less time than handing the read to another thread.
func (c content) isQuick() bool {
	const maxSize = 32 << 10
	chunks := c.layer.Chunks()
	return c.entry.Size <= maxSize && (chunks == nil || c.entry.Size == 0 || chunks.IsCached(int(c.entry.FirstChunk)))
}
