package index

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"reflect"
	"slices"
	"time"
)

// Check reads the layer's tar and verifies that every entry and chunk in the index agrees with the tar.
func (x *Index) Check(archive io.Reader) error {
	unseen := x.Entries
	var buffer []byte
	var frames *frameChecker
	if x.SharesFrames {
		frames = &frameChecker{unseen: x.Chunks, hash: sha256.New()}
		archive = io.TeeReader(archive, frames)
	}
	var places tarPlaces
	err := walk(archive, func(entry Entry, content io.Reader) error {
		if len(unseen) == 0 {
			return disagrees(entry.Name)
		}
		listed := unseen[0]
		unseen = unseen[1:]
		if x.SharesFrames && entry.Size > 0 && entry.TarOffset != places.startOf(x.Chunks, listed) {
			return disagrees(entry.Name)
		}
		entry.FirstChunk, entry.EndChunk = listed.FirstChunk, listed.EndChunk
		entry.ChunkOffset, entry.TarOffset = listed.ChunkOffset, 0
		if !reflect.DeepEqual(entry, listed) && !reflect.DeepEqual(x.coarsened(entry), listed) {
			return disagrees(entry.Name)
		}
		if x.SharesFrames { // frames checks the content
			return nil
		}
		return x.checkContent(&entry, content, &buffer)
	})
	if err == nil && len(unseen) > 0 {
		return disagrees(unseen[0].Name)
	}
	if err == nil && frames != nil {
		return frames.verdict()
	}
	return err
}

func disagrees(name string) error {
	return fmt.Errorf("index is %w: it disagrees with the tar at %.200q", ErrCorrupt, name)
}

// coarsened drops the details that stargz's tables cannot store: access times and fractions of a second.
func (x *Index) coarsened(entry Entry) Entry {
	if x.Format == Stargz || x.Format == EStargz {
		entry.ModTime = time.Unix(0, entry.ModTime).Round(time.Second).UnixNano()
		entry.AccessTime = entry.ModTime
	}
	return entry
}

func (x *Index) checkContent(entry *Entry, content io.Reader, buffer *[]byte) error {
	chunks := x.Chunks[entry.FirstChunk:entry.EndChunk]
	for fileOffset := int64(0); fileOffset < entry.Size; {
		size, isChunk := min(entry.Size-fileOffset, ChunkSize), len(chunks) > 0 && chunks[0].FileOffset == fileOffset
		if isChunk {
			size = int64(chunks[0].Size)
		} else if len(chunks) > 0 {
			size = min(size, chunks[0].FileOffset-fileOffset)
		}
		data := slices.Grow((*buffer)[:0], int(size))[:size]
		if _, err := io.ReadFull(content, data); err != nil {
			return fmt.Errorf("reading the tar: %w", err)
		}
		if isChunk && sha256.Sum256(data) != chunks[0].SHA256 || !isChunk && bytes.Count(data, []byte{0}) != len(data) {
			return disagrees(entry.Name)
		}
		*buffer, fileOffset = data, fileOffset+size
		if isChunk {
			chunks = chunks[1:]
		}
	}
	return nil
}

// CheckChunks reads the blob to its end and verifies that each chunk is at the offset that the index gives.
func (x *Index) CheckChunks(blob io.Reader) error {
	input := bufio.NewReaderSize(blob, 128<<10)
	var position int64
	var frame, scratch []byte
	for i := range x.Chunks {
		chunk := &x.Chunks[i]
		frame = slices.Grow(frame[:0], int(chunk.BlobLength))[:chunk.BlobLength]
		_, err := input.Discard(int(chunk.BlobOffset - position))
		if err == nil {
			_, err = io.ReadFull(input, frame)
		}
		if err == nil {
			scratch, err = chunk.Decode(frame, scratch)
		}
		if err != nil {
			return err
		}
		position = chunk.BlobOffset + int64(chunk.BlobLength)
	}
	_, err := input.WriteTo(io.Discard)
	return err
}
