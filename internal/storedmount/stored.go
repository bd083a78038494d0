package storedmount

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

const (
	// MaxMounts is the maximum number of cache mounts in one cache.
	MaxMounts = 64
	maxPacks  = 1024

	maxTableBytes = 16 << 20
)

// TableKey is the key of the record under which a cache stores its table of cache mounts.
var TableKey = digest.FromString("lazylayer cache mounts v1")

// BlobKey returns the key of the record that makes a cache keep one of a cache mount's blobs.
func BlobKey(blob digest.Digest) digest.Digest {
	return digest.FromString("lazylayer cache mount blob v1 " + blob.String())
}

// Name identifies a cache mount on any daemon.
type Name struct {
	// ID is BuildKit's ID for the mount. For a Dockerfile's mount it is a slash followed by the mount's id, or
	// by its target if it has no id.
	ID string `json:"id"`
	// Start is set for a mount with a uid, a gid or a mode.
	Start Start `json:"start,omitzero"`
}

// Start is the one empty directory that a mount begins with.
type Start struct {
	Directory string `json:"directory"`
	Mode      uint32 `json:"mode"`
	UID       uint32 `json:"uid"`
	GID       uint32 `json:"gid"`
}

// AsTyped returns the ID as it is written in a Dockerfile.
func (n Name) AsTyped() string { return strings.TrimPrefix(n.ID, "/") }

// String returns the name in a form that is safe to print.
func (n Name) String() string {
	if n.Start == (Start{}) {
		return fmt.Sprintf("%.200q", n.AsTyped())
	}
	return fmt.Sprintf("%.200q (uid %d, gid %d, mode %04o)", n.AsTyped(), n.Start.UID, n.Start.GID, n.Start.Mode)
}

// Blank returns the tree of a new mount.
func (n Name) Blank() *Tree {
	now := writable.TimeOf(time.Now())
	directory := func(mode, uid, gid uint32) *writable.Inode {
		return &writable.Inode{Mode: unix.S_IFDIR | mode, UID: uid, GID: gid, Modified: now, Accessed: now, Changed: now}
	}
	root := directory(0o755, 0, 0)
	if n.Start != (Start{}) {
		root.Children = []writable.Entry{{Name: n.Start.Directory, Inode: directory(n.Start.Mode, n.Start.UID, n.Start.GID)}}
	}
	return &Tree{Root: root}
}

// IsBlank reports whether a mount with that number of names holds no more than a new one.
func (n Name) IsBlank(names int) bool { return names <= len(n.Blank().Root.Children) }

// Stored is one state of a mount. Its JSON is part of the format.
type Stored struct {
	Name
	// Targets are the paths at which steps have mounted it. Exclusions match them too.
	Targets []string `json:"targets,omitempty"`
	// Peers has a mark for each mount that a step has used together with this one. The two fit only if their marks are equal.
	Peers map[string]string `json:"peers,omitempty"`
	// Used is when a step last opened the mount. Wanted is the last hour in which a build had a step with the mount.
	Used   time.Time `json:"used"`
	Wanted time.Time `json:"wanted"`
	// Files and Size are the number of names and the total size of the mount's tree, without holes.
	Files   int    `json:"files"`
	Size    int64  `json:"size"`
	Listing Blob   `json:"listing"`
	Packs   []Pack `json:"packs"`
	// PackSize is the limit for new packs, if a server has refused larger ones.
	PackSize int64 `json:"packSize,omitempty"`
	// Churn counts the latest builds in a row that would have been quicker on an extracted mount.
	Churn   int     `json:"churn,omitempty"`
	Writers Writers `json:"writers,omitzero"`
	// Job saved this copy, and Commands are those of its steps that had the mount. A build prefers a copy with its own.
	Job      steplist.Hash `json:"job,omitempty"`
	Commands []uint64      `json:"commands,omitempty"`
}

// LastUse returns the later of Used and Wanted.
func (s Stored) LastUse() time.Time {
	return slices.MaxFunc([]time.Time{s.Used, s.Wanted}, time.Time.Compare)
}

// Pack is a layer whose files are named by their numbers. Some of its chunks may no longer be in any listing.
type Pack struct {
	Blob
	TOCDigest digest.Digest `json:"tocDigest"`
	TailSize  int64         `json:"tailSize"`
	Profile   string        `json:"profile,omitempty"`
}

// Layer says how to read the pack lazily.
func (p Pack) Layer() layer.Layer {
	ref := index.Ref{TOCDigest: p.TOCDigest, BlobSize: p.Size, TailSize: p.TailSize}
	described := layer.Description{Blob: p.Digest, Index: ref, Profile: p.Profile}.Lazy()
	described.IsPack = true
	return described
}

// Layers returns the layer of each pack.
func (s Stored) Layers() (layers []layer.Layer) {
	for _, pack := range s.Packs {
		layers = append(layers, pack.Layer())
	}
	return layers
}

// Blobs returns the listing, and then the packs.
func (s Stored) Blobs() []Blob {
	blobs := []Blob{s.Listing}
	for _, pack := range s.Packs {
		blobs = append(blobs, pack.Blob)
	}
	return blobs
}

// FetchListing fetches the listing's blob, for [Stored.Tree] to verify and decode.
func (s Stored) FetchListing(ctx context.Context, sources Sources) ([]byte, error) {
	return fetchDocument(ctx, s.Listing, sources, maxListingBytes)
}

// IsValid reports whether all digests and sizes are valid.
func (s Stored) IsValid() bool {
	return s.Listing.isValid() && len(s.Packs) <= maxPacks && s.Size >= 0 && len(s.Writers) <= maxWriters &&
		!slices.ContainsFunc(s.Packs, func(p Pack) bool { return !p.isValid() || p.TOCDigest.Validate() != nil || p.TailSize < 0 })
}

type table struct {
	Mounts []Stored `json:"mounts"`
}

// NewTable returns the blob that lists a cache's mounts, and its bytes.
func NewTable(mounts []Stored) (Blob, []byte, error) {
	text, err := json.Marshal(table{mounts})
	if err != nil {
		return Blob{}, nil, err
	} else if len(text) > maxTableBytes/2 {
		return Blob{}, nil, fmt.Errorf("the table of cache mounts has %d bytes, and the limit is %d", len(text), maxTableBytes/2)
	}
	return newDocuments(document{"mounts.json", text})
}

// FetchTable fetches and decodes a blob that NewTable made.
func FetchTable(ctx context.Context, blob Blob, sources Sources) ([]Stored, error) {
	text, err := fetchDocument(ctx, blob, sources, maxTableBytes)
	if err == nil {
		text, err = openDocument(0, blob, text, maxTableBytes/2)
	}
	var decoded struct {
		Mounts [MaxMounts + 1]*Stored `json:"mounts"` // a fixed size limits the memory that decoding uses
	}
	if err == nil {
		err = json.Unmarshal(text, &decoded)
	}
	var mounts []Stored
	for _, mount := range decoded.Mounts {
		if mount != nil {
			mounts = append(mounts, *mount)
		}
	}
	if err == nil && (len(mounts) > MaxMounts || slices.ContainsFunc(mounts, func(s Stored) bool { return !s.IsValid() })) {
		err = errors.New("it lists too many mounts or packs, or a blob that is not valid")
	}
	if err != nil {
		return nil, fmt.Errorf("the table of cache mounts: %w", err)
	}
	return mounts, nil
}
