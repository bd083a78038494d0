package index

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/vbatts/tar-split/tar/storage"
)

// distinctLevels has one zstd level for each of the encoder's settings, with the most likely level first.
var distinctLevels = []int{DefaultLevel, 1, 7, 11}

var errDiffers = errors.New("compressing its tar again gives another blob")

// Rebuild recreates the blob in dest from chunks that the caller already has. From the blob itself, it reads
// only the first bytes and the tar's headers. It fails if the result does not have the wanted digest, which can
// happen if another release wrote the blob.
func (x *Index) Rebuild(dest *os.File, want digest.Digest, blob io.ReaderAt, chunk func(i int) ([]byte, error)) error {
	if x.Format != Lazylayer {
		return errDiffers
	}
	write, assemble := Write, func(archive io.Writer) error { return writeChunks(archive, 0, len(x.Chunks), chunk) }
	if x.SharesFrames {
		write = func(blob io.Writer, tar io.Reader, level int) (Ref, error) { return WriteShared(blob, tar, level, nil) }
	} else {
		tarSplit, _, err := x.readTarSplit(blob)
		if err != nil {
			return err
		}
		assemble = func(archive io.Writer) error { return x.assemble(archive, tarSplit, chunk) }
	}
	// The blob does not record its compression level, so try each level. Comparing the first bytes rules out a
	// wrong level early.
	start := make([]byte, min(x.Ref.BlobSize, 32<<10))
	if err := readFull(blob, start, 0); err != nil {
		return err
	}
	for _, level := range distinctLevels {
		archive, assembled := io.Pipe()
		go func() { assembled.CloseWithError(assemble(assembled)) }()
		verifier := want.Verifier()
		_, err := write(io.MultiWriter(&expecting{start}, verifier, io.NewOffsetWriter(dest, 0)), archive, level)
		_ = archive.Close()
		if err == nil && verifier.Verified() {
			return dest.Truncate(x.Ref.BlobSize)
		}
		if err != nil && !errors.Is(err, errDiffers) {
			return err
		}
	}
	return errDiffers
}

// expecting is a writer that fails as soon as the bytes written differ from an expected prefix.
type expecting struct{ rest []byte }

func (e *expecting) Write(p []byte) (int, error) {
	n := min(len(p), len(e.rest))
	if !bytes.Equal(p[:n], e.rest[:n]) {
		return 0, errDiffers
	}
	e.rest = e.rest[n:]
	return len(p), nil
}

// assemble writes the tar from tarSplit and the chunks. tarSplit is not verified here, because the caller
// checks the digest of the rebuilt blob.
func (x *Index) assemble(archive io.Writer, tarSplit []byte, chunk func(i int) ([]byte, error)) error {
	text, err := zstd.NewReader(bytes.NewReader(tarSplit), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxChunkSize))
	if err != nil {
		return err
	}
	defer text.Close()
	const maxRecordSize = 16 << 20
	limited := &io.LimitedReader{R: text}
	records := json.NewDecoder(limited)
	for entries := x.Entries; ; {
		var record storage.Entry
		limited.N = maxRecordSize
		if err := records.Decode(&record); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("reading the tar-split: %w", err)
		}
		if record.Type == storage.SegmentType {
			if _, err := archive.Write(record.Payload); err != nil {
				return err
			}
			continue
		}
		if len(entries) == 0 {
			return malformed("its tar-split has more entries")
		}
		if err := writeChunks(archive, int(entries[0].FirstChunk), int(entries[0].EndChunk), chunk); err != nil {
			return err
		}
		entries = entries[1:]
	}
}

func writeChunks(archive io.Writer, first, end int, chunk func(i int) ([]byte, error)) error {
	for i := first; i < end; i++ {
		data, err := chunk(i)
		if err == nil {
			_, err = archive.Write(data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
