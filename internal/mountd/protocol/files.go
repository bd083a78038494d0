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

// HasPatterns reports whether s uses wildcards, Include or Exclude. The listing for such a selection also has the root, and
// the directories and symlinks on the way to each match.
func (s Selection) HasPatterns() bool { return s.HasWildcard || len(s.Include)+len(s.Exclude) > 0 }

// FilesRequest names files to list or to fetch.
type FilesRequest struct {
	Chain     layer.Chain
	Selection Selection
	// WithDigests adds the digests of the selected files to a listing.
	WithDigests bool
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
	// Digest is the file's part of a cache key. It is empty unless it was asked for and the server can compute it.
	Digest []byte
	// IsSkipped is set for a directory that can hold no match of a wildcard. Such a record has only a Path.
	IsSkipped bool
	// IsCopyable is set if WriteFiles can create the file.
	IsCopyable bool
}
