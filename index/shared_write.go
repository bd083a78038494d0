package index

// This file writes the layout used for caches. Every frame is a chunk, and small files share a frame with each
// other and with the tar headers.

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
)

// These sizes trade the compression ratio against the cost of a small read. Halving them makes a cache 2 to 10% larger.
const (
	sharedFrameSize = 256 << 10
	// A file larger than maxSharedFileSize gets frames of its own, so its frames are the same in every layer.
	maxSharedFileSize = 128 << 10
	ownFrameSize      = 512 << 10
)

// StoredFrames returns, for each digest, a zstd frame that may have that content, or nil. The result may be
// shorter than sums. The function is called from several goroutines.
type StoredFrames func(sums [][sha256.Size]byte) [][]byte

// WriteShared is like [Write], for a layer that only lazylayer needs to read lazily. Small files share frames
// and there is no table for other tools, so the blob is smaller and quicker to make. Only [OpenAny] opens the
// blob.
//
// If stored returns a valid frame for a chunk of a large file, that frame is reused instead of compressing the
// chunk again. stored may be nil, and then the same tar and level always give the same blob.
func WriteShared(blob io.Writer, tar io.Reader, level int, stored StoredFrames) (Ref, error) {
	encoder, err := frameEncoder(zstd.EncoderLevelFromZstd(level))
	if err != nil {
		return Ref{}, err
	}
	out, table := &countingWriter{dest: blob}, &tableWriter{sharesFrames: true}
	var frames, digests []byte
	err = writeBatches(func(submit func(*batch) error) error {
		input := sharedScanner{batcher: batcher{submit: submit, batch: newBatch()}, input: bufio.NewReaderSize(tar, 32<<10), table: table}
		return input.scan()
	}, func(b *batch) { b.compress(encoder, stored) }, func(b *batch) error {
		for _, f := range b.frames {
			frames = binary.AppendUvarint(binary.AppendUvarint(frames, uint64(f.chunk.Size)), uint64(f.chunk.BlobLength))
			digests = append(digests, f.chunk.SHA256[:]...)
		}
		return out.write(b.blob)
	})
	if err != nil {
		return Ref{}, err
	}
	if table.unsupported == "" {
		table.rows, table.digests = append(frames, table.rows...), digests
	}
	return writeSharedMetadata(out, table.finish(encoder), encoder)
}

// writeSharedMetadata ends the blob the way Write does, so that any release can verify the table and see its
// version. The JSON table of contents is deliberately invalid for other tools, because they would treat a valid
// table without entries as an empty layer.
func writeSharedMetadata(out *countingWriter, table []byte, encoder *zstd.Encoder) (Ref, error) {
	const start = `{"version":1,"entries":"only in the compact table",`
	text := []byte(start + strings.Repeat(" ", sha256.BlockSize-len(start)))
	hash := sha256.New()
	hash.Write(text)
	proof, err := newProof(hash, sha256.BlockSize)
	if err != nil {
		return Ref{}, err
	}
	text = append(text, tocEnding(table)...)
	sum, stored, end := sha256.Sum256(text), encoder.EncodeAll(text, nil), trailer{tableSize: int64(len(table)), proof: proof}
	last := footer(out.size+skippableHeaderSize, int64(len(stored)), int64(len(text)), manifestTypeNone)
	if err := out.writeSkippable(stored, end.appendLocator(table, sum[:]), last); err != nil {
		return Ref{}, err
	}
	return Ref{TOCDigest: digest.NewDigestFromBytes(digest.SHA256, sum[:]), BlobSize: out.size, TailSize: end.tailSize()}, nil
}

// sharedScanner cuts a tar so that each file lies within one frame, or has whole frames to itself.
type sharedScanner struct {
	batcher
	input io.Reader
	table *tableWriter

	tarOffset int64
	frameRoom int
	inContent bool // the bytes now being read are file content, not headers
}

// Read passes the input to archive/tar, and copies every header byte into the frames on the way.
func (s *sharedScanner) Read(p []byte) (int, error) {
	n, err := s.input.Read(p)
	for rest := p[:n]; !s.inContent && len(rest) > 0; {
		room, err := s.share(1, len(rest))
		if err != nil {
			return n, err
		}
		rest = rest[copy(room, rest):]
	}
	s.tarOffset += int64(n)
	return n, err
}

// share reserves between least and most bytes in a shared frame, and returns them for the caller to fill.
func (s *sharedScanner) share(least, most int) ([]byte, error) {
	if s.frameRoom < least {
		if err := s.startFrame(frame{}); err != nil {
			return nil, err
		}
		s.frameRoom = sharedFrameSize
	}
	size := min(most, s.frameRoom)
	s.frameRoom -= size
	s.batch.frames[len(s.batch.frames)-1].chunk.Size += int32(size)
	return s.extendFrame(size), nil
}

func (s *sharedScanner) scan() error {
	archive := tar.NewReader(s)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("reading the tar: %w", err)
		}
		s.table.addAt(header, s.tarOffset)
		if hasContent(header) {
			if err := s.cutContent(archive, header.Size); err != nil {
				return fmt.Errorf("reading %.200q from the tar: %w", header.Name, err)
			}
		}
	}
	// Keep any bytes after the end marker, because the diff ID covers them too.
	if _, err := io.Copy(io.Discard, s); err != nil {
		return fmt.Errorf("reading the tar: %w", err)
	}
	return s.finish()
}

func (s *sharedScanner) cutContent(content io.Reader, size int64) error {
	s.inContent = true
	defer func() { s.inContent = false }()
	if size <= maxSharedFileSize {
		room, err := s.share(int(size), int(size))
		if err == nil {
			_, err = io.ReadFull(content, room)
		}
		return err
	}
	s.frameRoom = 0
	for offset := int64(0); offset < size; offset += ownFrameSize {
		length := min(ownFrameSize, size-offset)
		if err := s.startFrame(frame{chunk: Chunk{Size: int32(length)}, isReusable: true}); err != nil {
			return err
		}
		if _, err := io.ReadFull(content, s.extendFrame(int(length))); err != nil {
			return err
		}
	}
	return nil
}

// isFrameOf reports whether an untrusted frame decodes to content, within limits that any decoder accepts.
func isFrameOf(frame, content []byte) bool {
	decoder, err := strictDecoder()
	if err != nil || len(frame) == 0 || len(frame) > len(content)+len(content)/64+64 {
		return false
	}
	scratch := frameBuffers.Get().(*frameBuffer)
	defer frameBuffers.Put(scratch)
	decoded, err := decoder.DecodeAll(frame, scratch[:0])
	return err == nil && bytes.Equal(decoded, content)
}

// frameBuffer holds a decoded frame, plus slack for the decoder's wide copies.
type frameBuffer [ownFrameSize + 64]byte

var frameBuffers = sync.Pool{New: func() any { return new(frameBuffer) }}
