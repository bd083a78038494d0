package protocol

import (
	"bufio"
	"encoding/binary"
	"io"
	"strings"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Selection names files in a chain's merged view.
type Selection struct {
	// Path has all that is below it too.
	Path        string
	FollowsLink bool
	// HasWildcard makes Path a pattern. Include and Exclude are patterns below it, as in a .dockerignore.
	HasWildcard      bool
	Include, Exclude []string
}

// HasPatterns reports whether a listing for s has the whole tree.
func (s Selection) HasPatterns() bool { return s.HasWildcard || len(s.Include)+len(s.Exclude) > 0 }

// FilesRequest names files to list or to fetch.
type FilesRequest struct {
	Chain layer.Chain
	// Above has the extracted layers on top of it, lowest first.
	Above     []string
	Selection Selection
	// WithContents adds those of the selected files to a listing.
	WithContents bool
}

// WriteRequest asks for all that is below a selected directory to be made in Dest, which is empty.
type WriteRequest struct {
	Files FilesRequest
	Dest  string
	// Owner, unless it is nil, is that of every file.
	Owner *Owner
}

// Owner is a file's.
type Owner struct{ UID, GID uint32 }

// ListedFile is one record of a listing.
type ListedFile struct {
	ListedAttributes
	Path, Target string
}

// ListedAttributes are those of stat(2).
type ListedAttributes struct {
	Mode, UID, GID uint32
	Size           int64
	// IsWhole is set if the record says all that a mount would, but for times. Size bytes of content then follow it.
	IsWhole bool
	// IsCopyable is set if WriteFiles can make the file.
	IsCopyable bool
}

const listedAttributesSize = 3*4 + 8 + 2

// WriteRecord is by hand: a listing may have a million, and JSON would mangle names that are not UTF-8.
func (f ListedFile) WriteRecord(dest *bufio.Writer) error {
	record, err := binary.Append(dest.AvailableBuffer(), binary.LittleEndian, &f.ListedAttributes)
	if err == nil {
		_, err = dest.Write(append(record, f.Path+"\x00"+f.Target+"\x00"...))
	}
	return err
}

// ReadRecord returns io.EOF only after the last.
func (f *ListedFile) ReadRecord(source *bufio.Reader) error {
	var fixed [listedAttributesSize]byte
	if _, err := io.ReadFull(source, fixed[:]); err != nil {
		return err
	}
	_, _ = binary.Decode(fixed[:], binary.LittleEndian, &f.ListedAttributes) // it has the size
	for _, field := range []*string{&f.Path, &f.Target} {
		text, err := source.ReadString(0)
		if err == io.EOF {
			return io.ErrUnexpectedEOF
		} else if err != nil {
			return err
		}
		*field = strings.TrimSuffix(text, "\x00")
	}
	return nil
}
