package harness

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"
)

// TarEntry is a tar header and, for a regular file, the file's content.
type TarEntry struct {
	tar.Header
	Content []byte
}

var entryTime = time.Unix(1700000000, 0)

// File returns the entry of a regular file.
func File(name string, mode int64, content []byte) TarEntry {
	return TarEntry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, ModTime: entryTime}, content}
}

// Dir returns the entry of a directory.
func Dir(name string, mode int64) TarEntry {
	return TarEntry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode, ModTime: entryTime}}
}

// Symlink returns the entry of a symbolic link.
func Symlink(name, target string) TarEntry {
	return TarEntry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777, ModTime: entryTime}}
}

// Tar writes entries in order. It panics on a header that tar cannot express.
func Tar(entries ...TarEntry) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		entry.Size = int64(len(entry.Content))
		if err := writer.WriteHeader(&entry.Header); err != nil {
			panic(fmt.Errorf("tar entry %q: %w", entry.Name, err))
		}
		_, _ = writer.Write(entry.Content) // the size is right, and the buffer cannot fail
	}
	_ = writer.Close()
	return archive.Bytes()
}

// Untar is the reverse of Tar.
func Untar(archive []byte) (entries []TarEntry, _ error) {
	for reader := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return entries, nil
		} else if err != nil {
			return nil, err
		}
		content, err := io.ReadAll(reader)
		if err != nil {
			return nil, err
		}
		entries = append(entries, TarEntry{Header: *header, Content: content})
	}
}
