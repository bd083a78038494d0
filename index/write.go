package index

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"math"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
)

// DefaultLevel is zstd's default compression level.
const DefaultLevel = 3

// Write compresses a tar into a zstd:chunked blob. It uses all cores and holds a few megabytes of content per
// core. The same tar and zstd level always give the same blob, and the blob decompresses to the tar, byte for
// byte.
func Write(blob io.Writer, tar io.Reader, level int) (Ref, error) {
	encoder, err := frameEncoder(zstd.EncoderLevelFromZstd(level))
	if err != nil {
		return Ref{}, err
	}
	tarSplit, err := newTarSplitWriter()
	if err != nil {
		return Ref{}, err
	}
	out := blobWriter{countingWriter: countingWriter{dest: blob}}
	if out.toc, err = newTOCWriter(); err != nil {
		return Ref{}, err
	}

	err = writeBatches(func(submit func(*batch) error) error {
		input := scanner{batcher: batcher{submit: submit, batch: newBatch()}, input: bufio.NewReaderSize(tar, 32<<10), tarSplit: tarSplit}
		return input.scan()
	}, func(b *batch) { b.compress(encoder, nil) }, out.writeBatch)
	if err != nil {
		return Ref{}, err
	}
	return out.writeMetadata(tarSplit, encoder)
}

// blobWriter lays out the blob, and lists each entry once its offsets are known.
type blobWriter struct {
	countingWriter
	unlisted []Chunk
	toc      *tocWriter
	table    tableWriter
}

func (w *blobWriter) writeBatch(b *batch) error {
	for _, f := range b.frames {
		if f.chunk.Size > 0 {
			f.chunk.BlobOffset += w.size
			w.unlisted = append(w.unlisted, f.chunk)
		}
	}
	for _, entry := range b.entries {
		chunks := w.unlisted[:entry.chunks]
		w.unlisted = w.unlisted[entry.chunks:]
		w.table.add(entry.header, chunks)
		if err := w.toc.add(entry.header, chunks, entry.fileDigest); err != nil {
			return err
		}
	}
	return w.write(b.blob)
}

func (w *blobWriter) writeMetadata(tarSplit *tarSplitWriter, encoder *zstd.Encoder) (Ref, error) {
	storedTarSplit, err := tarSplit.finish()
	if err != nil {
		return Ref{}, err
	}
	table := w.table.finish(encoder)
	storedTOC, proof, err := w.toc.finish(storedTarSplit, table)
	if err != nil {
		return Ref{}, err
	}
	end := trailer{tableSize: int64(len(table)), proof: proof}
	tocOffset := w.size + int64(len(storedTarSplit)) + 2*skippableHeaderSize
	last := footer(tocOffset, int64(len(storedTOC)), w.toc.size, manifestTypeCRFS)
	if err := w.writeSkippable(storedTarSplit, storedTOC, end.appendLocator(table, w.toc.hash.Sum(nil)), last); err != nil {
		return Ref{}, err
	}
	return Ref{TOCDigest: digest.NewDigest(digest.SHA256, w.toc.hash), BlobSize: w.size, TailSize: end.tailSize()}, nil
}

type countingWriter struct {
	dest io.Writer
	size int64
}

func (w *countingWriter) write(p []byte) error {
	n, err := w.dest.Write(p)
	w.size += int64(n)
	return err
}

// writeSkippable writes each payload in a skippable frame, which zstd decoders ignore.
func (w *countingWriter) writeSkippable(payloads ...[]byte) error {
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
