package index

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// List reads a plain tar to its last byte, and returns its entries with their TarOffset.
func List(archive io.Reader) ([]Entry, error) {
	var entries []Entry
	var textBytes, xattrs uint64
	err := walk(archive, func(entry Entry, _ io.Reader) error {
		textBytes += uint64(len(entry.Name) + len(entry.LinkName))
		for _, xattr := range entry.Xattrs {
			textBytes += uint64(len(xattr.Name) + len(xattr.Value))
		}
		entries, xattrs = append(entries, entry), xattrs+uint64(len(entry.Xattrs))
		return cmp.Or(checkLimit("entries", uint64(len(entries)), maxEntries),
			checkLimit("bytes of names", textBytes, maxSectionSize), checkLimit("extended attributes", xattrs, maxXattrs))
	})
	return entries, err
}

// walk calls visit for each entry, and then reads any bytes that follow the last entry.
func walk(archive io.Reader, visit func(entry Entry, content io.Reader) error) error {
	input := &skipper{Reader: bufio.NewReaderSize(archive, 256<<10)}
	err := eachEntry(input, func(header *tar.Header, content io.Reader) error {
		if problem := unrepresentable(header); problem != "" {
			return fmt.Errorf("%w: %.200q %s", ErrUnsupported, header.Name, problem)
		}
		return visit(entryOf(header, input.offset), content)
	})
	if err == nil {
		_, err = input.WriteTo(io.Discard)
	}
	return err
}

// entryOf converts a tar header to an Entry. It clones the strings, which could keep a large PAX header in memory.
func entryOf(header *tar.Header, contentOffset int64) Entry {
	entry := Entry{Type: header.Typeflag, Name: strings.Clone(header.Name), Mode: uint32(header.Mode & 0o7777)}
	entry.UID, entry.GID = uint32(header.Uid), uint32(header.Gid)
	entry.ModTime, entry.AccessTime = extractedTimes(header)
	xattrs := xattrsOf(header)
	for _, name := range slices.Sorted(maps.Keys(xattrs)) {
		entry.Xattrs = append(entry.Xattrs, Xattr{strings.Clone(name), string(xattrs[name])})
	}
	switch header.Typeflag {
	case tar.TypeLink, tar.TypeSymlink:
		entry.LinkName = strings.Clone(header.Linkname)
	case tar.TypeChar, tar.TypeBlock:
		entry.DevMajor, entry.DevMinor = uint32(header.Devmajor), uint32(header.Devminor)
	case tar.TypeReg:
		entry.Size, entry.TarOffset = header.Size, contentOffset
	}
	return entry
}

// skipper counts the bytes read, and implements Seek so that archive/tar can skip content without copying it.
type skipper struct {
	*bufio.Reader
	offset int64
}

func (s *skipper) Read(dest []byte) (int, error) {
	n, err := s.Reader.Read(dest)
	s.offset += int64(n)
	return n, err
}

func (s *skipper) Seek(distance int64, whence int) (int64, error) {
	if whence != io.SeekCurrent || distance < 0 {
		return s.offset, errors.ErrUnsupported
	}
	n, err := s.Discard(int(distance))
	s.offset += int64(n)
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return s.offset, err
}
