package index

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
)

// eachEntry calls visit for each entry of a tar, and stops after the end marker.
func eachEntry(input io.Reader, visit func(header *tar.Header, content io.Reader) error) error {
	archive := tar.NewReader(input)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return fmt.Errorf("reading the tar: %w", err)
		}
		if err := visit(header, archive); err != nil {
			return err
		}
	}
}

// hasContent reports whether the entry is a non-empty regular file whose content the tar stores as is.
func hasContent(header *tar.Header) bool {
	return header.Typeflag == tar.TypeReg && header.Size > 0 && !isSparse(header)
}

// layout decides where a tar is cut into frames.
type layout interface {
	// addEntry is called for each entry. It must read the whole content if the entry [hasContent].
	addEntry(header *tar.Header, content io.Reader) error
	// addOther gets all other bytes: headers, padding and the end of the tar.
	addOther(p []byte) error
	// endEntries is called after the end marker.
	endEntries()
}

// scan hands every byte of a tar to a layout.
func scan(input io.Reader, l layout) error {
	tee := &headerTee{input: input, layout: l}
	err := eachEntry(tee, func(header *tar.Header, content io.Reader) error {
		tee.inContent = true
		defer func() { tee.inContent = false }()
		if err := l.addEntry(header, content); err != nil {
			return fmt.Errorf("reading %.200q from the tar: %w", header.Name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	l.endEntries()
	// Keep any bytes after the end marker, because the diff ID covers them too.
	if _, err := io.Copy(io.Discard, tee); err != nil {
		return fmt.Errorf("reading the tar: %w", err)
	}
	return nil
}

// headerTee passes the input to archive/tar, and gives the layout the bytes that archive/tar keeps to itself.
type headerTee struct {
	input     io.Reader
	layout    layout
	inContent bool
}

func (t *headerTee) Read(p []byte) (int, error) {
	n, err := t.input.Read(p)
	if !t.inContent {
		if err := t.layout.addOther(p[:n]); err != nil {
			return n, err
		}
	}
	return n, err
}
