package index

import (
	"crypto/sha256"
	"fmt"
	"io"
	"reflect"
	"slices"
)

// Check reads the layer's tar, and makes sure that the index says of each entry
// and chunk what the tar does.
func (x *Index) Check(archive io.Reader) error {
	disagrees := func(name string) error {
		return fmt.Errorf("index is %w: it disagrees with the tar at %.200q", ErrCorrupt, name)
	}
	unseen := x.Entries
	var data []byte
	err := walk(archive, func(entry Entry, content io.Reader) error {
		if len(unseen) == 0 {
			return disagrees(entry.Name)
		}
		entry.FirstChunk, entry.EndChunk, entry.TarOffset = unseen[0].FirstChunk, unseen[0].EndChunk, 0
		if !reflect.DeepEqual(entry, unseen[0]) {
			return disagrees(entry.Name)
		}
		unseen = unseen[1:]
		for i := int(entry.FirstChunk); i < int(entry.EndChunk); i++ {
			size := int(x.Chunks[i].Size)
			data = slices.Grow(data[:0], size)[:size]
			if _, err := io.ReadFull(content, data); err != nil {
				return fmt.Errorf("reading the tar: %w", err)
			}
			if sha256.Sum256(data) != x.Chunks[i].SHA256 {
				return disagrees(entry.Name)
			}
		}
		return nil
	})
	if err == nil && len(unseen) > 0 {
		return disagrees(unseen[0].Name)
	}
	return err
}
