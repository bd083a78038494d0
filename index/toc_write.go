package index

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"hash"
	"io"
	"time"

	"github.com/opencontainers/go-digest"
)

// tocWriter builds the JSON table of contents that other tools read.
type tocWriter struct {
	dest      io.Writer // in memory, so writing cannot fail
	hash      hash.Hash
	size      int64
	separator string

	// table is the compact table, and proof ties it to the hash. finish sets both.
	table []byte
	proof proof
}

func newTOCWriter(dest io.Writer, start string) *tocWriter {
	t := &tocWriter{dest: dest, hash: sha256.New()}
	t.write([]byte(start))
	return t
}

func (t *tocWriter) write(p []byte) {
	t.hash.Write(p)
	t.size += int64(len(p))
	_, _ = t.dest.Write(p)
}

// add appends one tar entry. fileDigest is needed only for a file of several chunks.
func (t *tocWriter) add(header *tar.Header, chunks []Chunk, fileDigest digest.Digest) {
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
		t.writeEntry(&entry)
		return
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
		t.writeEntry(&entry)
	}
}

func (t *tocWriter) writeEntry(entry *tocEntry) {
	encoded, _ := json.Marshal(entry) // no field can fail
	t.write([]byte(t.separator))
	t.write(encoded)
	t.separator = ","
}

// finish pads the JSON to a whole block of the hash, and ends it with the digest of the compact table.
func (t *tocWriter) finish(table []byte) {
	for t.size%sha256.BlockSize != 0 {
		t.write([]byte(" "))
	}
	t.table, t.proof = table, newProof(t.hash, t.size)
	t.write(tocEnding(table))
}

func tocTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}
