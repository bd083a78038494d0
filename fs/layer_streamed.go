package fs

import (
	"fmt"
	"io"
	"math"
	"os"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
)

// StreamLayer decompresses a blob that has no index into file, which must be empty, and lists the tar's entries
// as it goes. It returns a layer only if the tar matches diffID, and the layer then owns the file. If diffID is
// empty, the blob reader must do its own verification.
func StreamLayer(name string, blob io.Reader, diffID digest.Digest, file *os.File) (*Layer, error) {
	archive := index.Decompress(blob)
	defer archive.Close()
	return listTar(name, io.TeeReader(archive, file), diffID, file)
}

// ReopenLayer verifies a file that [StreamLayer] has written, and returns a layer that reads from it.
func ReopenLayer(name string, diffID digest.Digest, file *os.File) (*Layer, error) {
	return listTar(name, io.NewSectionReader(file, 0, math.MaxInt64), diffID, file)
}

func listTar(name string, archive io.Reader, diffID digest.Digest, file *os.File) (*Layer, error) {
	var verifier digest.Verifier
	if diffID != "" {
		if err := diffID.Validate(); err != nil {
			return nil, fmt.Errorf("layer %s: diff ID %q: %w", name, diffID, err)
		}
		verifier = diffID.Verifier()
		archive = io.TeeReader(archive, verifier)
	}
	entries, err := index.List(archive)
	if err != nil {
		return nil, fmt.Errorf("layer %s: %w", name, err)
	}
	if verifier != nil && !verifier.Verified() {
		return nil, fmt.Errorf("layer %s is %w: it does not match its diff ID %s", name, index.ErrCorrupt, diffID)
	}
	return &Layer{name, entries, tarFile{file}}, nil
}

type tarFile struct{ *os.File }

func (t tarFile) fill(dest []byte, entry *index.Entry, fileOffset int64, _ bool) error {
	_, err := t.ReadAt(dest, entry.TarOffset+fileOffset)
	return err
}
