package index

// This file writes the per-file layout, in which each chunk starts a frame, and the end that both layouts have.

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc64"
	"io"
	"math"

	"github.com/opencontainers/go-digest"
	"github.com/vbatts/tar-split/tar/storage"
)

// DefaultLevel is zstd's default compression level.
const DefaultLevel = 3

// Write compresses a tar into a zstd:chunked blob. It uses all cores and holds a few megabytes of content per
// core. The same tar and zstd level always give the same blob, and the blob decompresses to the tar, byte for
// byte.
func Write(blob io.Writer, tar io.Reader, level int) (Ref, error) {
	encoder, out, table := frameEncoder(level), &blobWriter{dest: blob}, &tableWriter{}
	frames, storedTOC := &perFileLayout{tarSplit: newTarSplitWriter()}, newSection()
	toc := newTOCWriter(storedTOC, `{"version":1,"entries":[`)
	var unlisted []Chunk // an entry is listed once the offsets of all its chunks are known
	err := frames.run(tar, frames, encoder, func(b *batch) error {
		for _, f := range b.frames {
			if f.chunk.Size > 0 {
				f.chunk.BlobOffset += out.size
				unlisted = append(unlisted, f.chunk)
			}
		}
		for _, entry := range b.entries {
			table.add(entry.header, unlisted[:entry.chunks])
			toc.add(entry.header, unlisted[:entry.chunks], entry.fileDigest)
			unlisted = unlisted[entry.chunks:]
		}
		return out.write(b.blob)
	})
	if err != nil {
		return Ref{}, err
	}
	tarSplit := frames.tarSplit.finish()
	if err := out.writeSkippable(tarSplit); err != nil {
		return Ref{}, err
	}
	toc.write(fmt.Appendf(nil, `],"tarSplitDigest":"sha256:%x",`, sha256.Sum256(tarSplit)))
	toc.finish(table.finish(encoder))
	return out.writeEnd(toc, storedTOC.finish(), manifestTypeCRFS)
}

type perFileLayout struct {
	batcher
	tarSplit  *tarSplitWriter
	frameRoom int // how many more header and padding bytes fit in the last frame
}

func (l *perFileLayout) addEntry(header *tar.Header, content io.Reader) (err error) {
	entry := scannedEntry{header: header}
	var crc []byte
	if hasContent(header) {
		crc, err = l.cutContent(content, &entry)
	}
	if err == nil {
		l.tarSplit.addFile(header, crc)
		l.batch.entries = append(l.batch.entries, entry)
	}
	return err
}

func (l *perFileLayout) cutContent(content io.Reader, entry *scannedEntry) (crc []byte, err error) {
	size, checksum, whole := entry.header.Size, crc64.New(storage.CRCTable), digest.SHA256.Digester()
	for offset := int64(0); offset < size; offset += ChunkSize {
		piece, err := l.readFrame(content, Chunk{FileOffset: offset, Size: int32(min(ChunkSize, size-offset))})
		if err != nil {
			return nil, err
		}
		checksum.Write(piece)
		if size > ChunkSize {
			whole.Hash().Write(piece)
		}
		entry.chunks++
	}
	if size > ChunkSize {
		entry.fileDigest = whole.Digest()
	}
	l.frameRoom = maxFrameTail
	return checksum.Sum(nil), nil
}

// addOther appends to the last frame, and starts a new frame when the last one is full.
func (l *perFileLayout) addOther(p []byte) error {
	l.tarSplit.addOther(p)
	for len(p) > 0 {
		if l.frameRoom == 0 {
			if err := l.startFrame(Chunk{}); err != nil {
				return err
			}
			l.frameRoom = ChunkSize
		}
		n := copy(l.extendFrame(min(len(p), l.frameRoom)), p)
		l.frameRoom -= n
		p = p[n:]
	}
	return nil
}

func (l *perFileLayout) endEntries() { l.tarSplit.endSegment() }

type blobWriter struct {
	dest io.Writer
	size int64
}

func (w *blobWriter) write(p []byte) error {
	n, err := w.dest.Write(p)
	w.size += int64(n)
	return err
}

// writeEnd writes a finished table of contents, the compact table with its locator, and the footer.
func (w *blobWriter) writeEnd(toc *tocWriter, storedTOC []byte, manifestType int64) (Ref, error) {
	end := trailer{tableSize: int64(len(toc.table)), proof: toc.proof}
	last := footer(w.size+skippableHeaderSize, int64(len(storedTOC)), toc.size, manifestType)
	if err := w.writeSkippable(storedTOC, end.appendLocator(toc.table, toc.hash.Sum(nil)), last); err != nil {
		return Ref{}, err
	}
	return Ref{TOCDigest: digest.NewDigest(digest.SHA256, toc.hash), BlobSize: w.size, TailSize: end.tailSize()}, nil
}

// writeSkippable writes each payload in a skippable frame, which zstd decoders ignore.
func (w *blobWriter) writeSkippable(payloads ...[]byte) error {
	for _, payload := range payloads {
		if int64(len(payload)) > math.MaxUint32 {
			return fmt.Errorf("%d bytes of layer metadata exceed the 4 GiB that a zstd frame can skip", len(payload))
		}
		header := binary.LittleEndian.AppendUint32(nil, skippableMagic)
		if err := w.write(binary.LittleEndian.AppendUint32(header, uint32(len(payload)))); err != nil {
			return err
		}
		if err := w.write(payload); err != nil {
			return err
		}
	}
	return nil
}
