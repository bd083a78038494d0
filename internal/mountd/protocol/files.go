package protocol

import (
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

// ListedFile is one record of a listing, with a file's attributes as stat(2) reports them. Records are sent as gob,
// because JSON would corrupt names that are not UTF-8.
type ListedFile struct {
	Path, Target   string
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
