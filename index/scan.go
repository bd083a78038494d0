package index

import (
	"archive/tar"
	"errors"
	"fmt"
	"hash/crc64"
	"io"

	"github.com/opencontainers/go-digest"
	"github.com/vbatts/tar-split/tar/storage"
)

// scanner cuts a tar so that each chunk starts a frame.
type scanner struct {
	batcher
	input    io.Reader
	tarSplit *tarSplitWriter

	frameRoom int  // how many more header and padding bytes fit in the last frame
	inContent bool // the bytes now being read are file content, not headers
}

// Read passes the input to archive/tar, and copies every header byte into the frames on the way.
func (s *scanner) Read(p []byte) (int, error) {
	n, err := s.input.Read(p)
	if !s.inContent {
		if err := s.keep(p[:n]); err != nil {
			return n, err
		}
	}
	return n, err
}

func (s *scanner) scan() error {
	archive := tar.NewReader(s)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("reading the tar: %w", err)
		}
		entry := scannedEntry{header: header}
		var crc []byte
		if hasContent(header) {
			if crc, err = s.cutContent(archive, &entry); err != nil {
				return fmt.Errorf("reading %.200q from the tar: %w", header.Name, err)
			}
		}
		if err := s.tarSplit.addFile(header, crc); err != nil {
			return err
		}
		s.batch.entries = append(s.batch.entries, entry)
	}
	// Keep any bytes after the end marker, because the diff ID covers them too.
	if err := s.tarSplit.endSegment(); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, s); err != nil {
		return fmt.Errorf("reading the tar: %w", err)
	}
	return s.finish()
}

// hasContent reports whether the entry is a non-empty regular file whose content the tar stores as is.
func hasContent(header *tar.Header) bool {
	return header.Typeflag == tar.TypeReg && header.Size > 0 && !isSparse(header)
}

func (s *scanner) cutContent(content io.Reader, entry *scannedEntry) (crc []byte, err error) {
	s.inContent = true
	defer func() { s.inContent = false }()
	size := entry.header.Size
	checksum := crc64.New(storage.CRCTable)
	whole := digest.SHA256.Digester()
	for offset := int64(0); offset < size; offset += chunkSize {
		chunk := Chunk{FileOffset: offset, Size: int32(min(chunkSize, size-offset))}
		if err := s.startFrameWithRoom(chunk, maxFrameTail); err != nil {
			return nil, err
		}
		piece := s.extendFrame(int(chunk.Size))
		if _, err := io.ReadFull(content, piece); err != nil {
			return nil, err
		}
		checksum.Write(piece)
		if size > chunkSize {
			whole.Hash().Write(piece)
		}
		entry.chunks++
	}
	if size > chunkSize {
		entry.fileDigest = whole.Digest()
	}
	return checksum.Sum(nil), nil
}

// keep appends headers and padding to the last frame, and starts a new frame when the last one is full.
func (s *scanner) keep(p []byte) error {
	if _, err := s.tarSplit.Write(p); err != nil {
		return err
	}
	for len(p) > 0 {
		if s.frameRoom == 0 {
			if err := s.startFrameWithRoom(Chunk{}, chunkSize); err != nil {
				return err
			}
		}
		n := copy(s.extendFrame(min(len(p), s.frameRoom)), p)
		s.frameRoom -= n
		p = p[n:]
	}
	return nil
}

func (s *scanner) startFrameWithRoom(chunk Chunk, room int) error {
	s.frameRoom = room
	return s.startFrame(frame{chunk: chunk})
}
