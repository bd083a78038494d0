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
	// Path selects a file, or a directory and everything below it.
	Path        string
	FollowsLink bool
	// HasWildcard makes Path a pattern. Include and Exclude are patterns below it, as in a .dockerignore.
	HasWildcard      bool
	Include, Exclude []string
}

// HasPatterns reports whether s uses wildcards, Include or Exclude. The listing for such a selection covers the whole
// tree.
func (s Selection) HasPatterns() bool { return s.HasWildcard || len(s.Include)+len(s.Exclude) > 0 }

// FilesRequest names files to list or to fetch.
type FilesRequest struct {
	Chain layer.Chain
	// Above lists the directories of the extracted layers on top of Chain, lowest first.
	Above     []string
	Selection Selection
	// WithContents adds the contents of the selected files to a listing.
	WithContents bool
}

// WriteRequest asks the server to copy everything below the selected directory into Dest, which must be empty.
type WriteRequest struct {
	Files FilesRequest
	Dest  string
	// Owner, if not nil, overrides the owner of every file.
	Owner *Owner
}

// Owner is the user and group that own a file.
type Owner struct{ UID, GID uint32 }

// ListedFile is one record of a listing.
type ListedFile struct {
	ListedAttributes
	Path, Target string
}

// ListedAttributes are a listed file's attributes, as stat(2) reports them.
type ListedAttributes struct {
	Mode, UID, GID uint32
	Size           int64
	ModTime        int64 // in seconds
	// Layer is the position of the layer that holds a regular file, lowest first.
	Layer uint32
	// IsWhole is set if the record holds everything that a mount would show of the file, except its times. The record
	// is then followed by Size bytes of content.
	IsWhole bool
	// IsCopyable is set if WriteFiles can create the file.
	IsCopyable bool
}

const listedAttributesSize = 4*4 + 2*8 + 2

// WriteRecord writes f in a custom binary encoding. A listing may have a million records, and JSON would corrupt
// names that are not UTF-8.
func (f ListedFile) WriteRecord(dest *bufio.Writer) error {
	record, err := binary.Append(dest.AvailableBuffer(), binary.LittleEndian, &f.ListedAttributes)
	if err == nil {
		_, err = dest.Write(append(record, f.Path+"\x00"+f.Target+"\x00"...))
	}
	return err
}

// ReadRecord reads the next record into f. It returns io.EOF only after the last complete record.
func (f *ListedFile) ReadRecord(source *bufio.Reader) error {
	var fixed [listedAttributesSize]byte
	if _, err := io.ReadFull(source, fixed[:]); err != nil {
		return err
	}
	_, _ = binary.Decode(fixed[:], binary.LittleEndian, &f.ListedAttributes) // the buffer has exactly the right size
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
