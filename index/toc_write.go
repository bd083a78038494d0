package index

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"hash"
	"time"

	"github.com/opencontainers/go-digest"
)

// tocWriter builds the JSON table of contents that other tools read.
type tocWriter struct {
	section   *section
	hash      hash.Hash
	size      int64
	separator string
}

func newTOCWriter() (*tocWriter, error) {
	s, err := newSection()
	if err != nil {
		return nil, err
	}
	t := &tocWriter{section: s, hash: sha256.New()}
	return t, t.write([]byte(`{"version":1,"entries":[`))
}

func (t *tocWriter) write(p []byte) error {
	t.hash.Write(p)
	t.size += int64(len(p))
	_, err := t.section.Write(p)
	return err
}

// add appends one tar entry. fileDigest is needed only for a file of several chunks.
func (t *tocWriter) add(header *tar.Header, chunks []Chunk, fileDigest digest.Digest) error {
	entry := tocEntry{
		Type: tocTypes[header.Typeflag], Name: header.Name, LinkName: header.Linkname,
		Mode: header.Mode, Size: header.Size, UID: header.Uid, GID: header.Gid,
		ModTime: tocTime(header.ModTime), AccessTime: tocTime(header.AccessTime), ChangeTime: tocTime(header.ChangeTime),
		DevMajor: header.Devmajor, DevMinor: header.Devminor, Xattrs: xattrsOf(header), Digest: fileDigest,
	}
	if entry.Type == "" || isSparse(header) {
		// Use an unknown type, which makes readers stop. A reader that skipped the entry, or treated it as a
		// plain file, would serve a wrong tree.
		entry.Type = "unsupported"
	}
	if len(chunks) == 0 {
		return t.writeEntry(&entry)
	}
	last := chunks[len(chunks)-1]
	for i, chunk := range chunks {
		if i > 0 {
			entry = tocEntry{Type: "chunk", Name: header.Name, ChunkOffset: chunk.FileOffset}
		}
		entry.Offset = chunk.BlobOffset
		entry.ChunkDigest = digest.NewDigestFromBytes(digest.SHA256, chunk.SHA256[:])
		if len(chunks) == 1 {
			entry.Digest = entry.ChunkDigest
		} else {
			entry.ChunkSize = int64(chunk.Size)
		}
		if i == 0 || i == len(chunks)-1 {
			entry.EndOffset = last.BlobOffset + int64(last.BlobLength)
		}
		if err := t.writeEntry(&entry); err != nil {
			return err
		}
	}
	return nil
}

func (t *tocWriter) writeEntry(entry *tocEntry) error {
	encoded, err := json.Marshal(entry)
	if err != nil {
		return err
	}
	if err := t.write([]byte(t.separator)); err != nil {
		return err
	}
	t.separator = ","
	return t.write(encoded)
}

// finish ends the JSON with the digests of the tar-split and the compact table.
func (t *tocWriter) finish(tarSplit, table []byte) (stored []byte, p proof, err error) {
	text := fmt.Appendf(nil, `],"tarSplitDigest":"sha256:%x",`, sha256.Sum256(tarSplit))
	for (t.size+int64(len(text)))%sha256.BlockSize != 0 {
		text = append(text, ' ')
	}
	if err := t.write(text); err != nil {
		return nil, proof{}, err
	}
	if p, err = newProof(t.hash, t.size); err != nil {
		return nil, proof{}, err
	}
	if err := t.write(tocEnding(table)); err != nil {
		return nil, proof{}, err
	}
	stored, err = t.section.finish()
	return stored, p, err
}

func tocTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}
