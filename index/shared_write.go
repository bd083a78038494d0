package index

// This file writes the layout used for caches. Every frame is a chunk, and small files share a frame with each
// other and with the tar headers.

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"io"
)

// These sizes trade the compression ratio against the cost of a small read. Halving them makes a cache 2 to 10% larger.
const (
	sharedFrameSize = 256 << 10
	// A file larger than maxSharedFileSize gets frames of its own, so its frames are the same in every layer.
	maxSharedFileSize = 128 << 10
	ownFrameSize      = 512 << 10
)

// WriteShared is like [Write], for a layer that only lazylayer needs to read lazily. Small files share frames
// and there is no table for other tools, so the blob is smaller and quicker to make. Only [OpenAny] opens the
// blob.
func WriteShared(blob io.Writer, tar io.Reader, level int) (Ref, error) {
	encoder, out, table := frameEncoder(level), &blobWriter{dest: blob}, &tableWriter{sharesFrames: true}
	frames := &sharedLayout{table: table}
	var sizes, digests []byte
	err := frames.run(tar, frames, encoder, func(b *batch) error {
		for _, f := range b.frames {
			sizes = binary.AppendUvarint(binary.AppendUvarint(sizes, uint64(f.chunk.Size)), uint64(f.chunk.BlobLength))
			digests = append(digests, f.chunk.SHA256[:]...)
		}
		return out.write(b.blob)
	})
	if err != nil {
		return Ref{}, err
	}
	if table.unsupported == "" {
		table.rows, table.digests = append(sizes, table.rows...), digests
	}
	// The blob ends as one from Write does, so that any release can verify the table and see its version. The table of
	// contents is deliberately invalid for other tools, because they would treat one without entries as an empty layer.
	var text bytes.Buffer
	toc := newTOCWriter(&text, `{"version":1,"entries":"only in the compact table",`)
	toc.finish(table.finish(encoder))
	return out.writeEnd(toc, encoder.EncodeAll(text.Bytes(), nil), manifestTypeNone)
}

// sharedLayout cuts a tar so that each file lies within one frame, or has whole frames to itself.
type sharedLayout struct {
	batcher
	table     *tableWriter
	frameRoom int
}

// share reserves between least and most bytes in a shared frame, and returns them for the caller to fill.
func (l *sharedLayout) share(least, most int) ([]byte, error) {
	if l.frameRoom < least {
		if err := l.startFrame(Chunk{}); err != nil {
			return nil, err
		}
		l.frameRoom = sharedFrameSize
	}
	size := min(most, l.frameRoom)
	l.frameRoom -= size
	l.batch.frames[len(l.batch.frames)-1].chunk.Size += int32(size)
	return l.extendFrame(size), nil
}

func (l *sharedLayout) addEntry(header *tar.Header, content io.Reader) error {
	l.table.addAt(header, l.tarOffset)
	if !hasContent(header) {
		return nil
	}
	if header.Size <= maxSharedFileSize {
		room, err := l.share(int(header.Size), int(header.Size))
		if err == nil {
			_, err = io.ReadFull(content, room)
		}
		return err
	}
	l.frameRoom = 0
	for left := header.Size; left > 0; left -= ownFrameSize {
		if _, err := l.readFrame(content, Chunk{Size: int32(min(ownFrameSize, left))}); err != nil {
			return err
		}
	}
	return nil
}

func (l *sharedLayout) addOther(p []byte) error {
	for len(p) > 0 {
		room, err := l.share(1, len(p))
		if err != nil {
			return err
		}
		p = p[copy(room, p):]
	}
	return nil
}

func (*sharedLayout) endEntries() {}
