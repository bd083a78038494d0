package harness

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"os"
)

// WalkBundle visits each entry of an exported build record, and checks the gzip's checksum.
func WalkBundle(path string, visit func(*tar.Header, io.Reader) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	unzipped, err := gzip.NewReader(file)
	for entries := tar.NewReader(unzipped); err == nil; {
		var header *tar.Header
		if header, err = entries.Next(); err == nil {
			err = visit(header, entries)
		} else if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, unzipped)
			return err
		}
	}
	return err
}
