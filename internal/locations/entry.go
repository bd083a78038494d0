package locations

import (
	"maps"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// Entry is what is known about one blob.
type Entry struct {
	Description
	// Locations has the most recently named location first.
	Locations []Location
	// Named is when a build last gave a location or an original.
	Named time.Time
	// IsDeferred is set once stock BuildKit would have downloaded the blob. It stays set after the download.
	IsDeferred bool
	// Original is the blob that a zstd:chunked blob was converted from, according to its latest import.
	Original *ocispec.Descriptor

	// unclaimed is when the table found that all the builds that had named the blob had ended.
	unclaimed time.Time
	saved     string // the text of the entry's file, if it has one
}

// IsLazy reports whether a blob is deferred and has an index. BuildKit never downloads such a blob by itself.
func (e Entry) IsLazy() bool { return e.IsDeferred && e.HasIndex() }

// IsOnlyOnClients reports whether the blob has locations, and all of them are on clients' machines.
func (e Entry) IsOnlyOnClients() bool {
	return len(e.Locations) > 0 && !slices.ContainsFunc(e.Locations, func(l Location) bool { return !l.IsOnClient() })
}

// LatestRepository returns the most recently named location, if that is a repository.
func (e Entry) LatestRepository() (Repository, bool) {
	if len(e.Locations) == 0 || e.Locations[0].Store != nil {
		return Repository{}, false
	}
	return e.Locations[0].Repository, true
}

// LocationsFor returns the blob's locations, set up to log in with the given sessions.
func (e Entry) LocationsFor(sessions []string) (usable []Location) {
	for _, l := range e.Locations {
		if !l.IsOnClient() { // another client could disconnect at any moment
			l.Sessions = l.mayLogIn(sessions)
			usable = append(usable, l)
		}
	}
	return usable
}

// Description is what a descriptor claims about a layer.
type Description struct {
	layer.Description
	MediaType string
	// PodmanAnnotations is nil unless the descriptor had podman's annotations.
	PodmanAnnotations map[string]string
	// StargzAnnotations holds the stargz annotations that BuildKit keeps.
	StargzAnnotations map[string]string
}

// Descriptor converts the Description back to a descriptor. Only the access profile is lost.
func (d Description) Descriptor() ocispec.Descriptor {
	annotations := maps.Clone(d.PodmanAnnotations)
	if annotations == nil {
		annotations = map[string]string{}
		if d.HasIndex() {
			annotations = chunked.Annotations(d.Index)
		}
		maps.Copy(annotations, d.StargzAnnotations)
	}
	annotations[labels.LabelUncompressed] = d.DiffID.String()
	return ocispec.Descriptor{MediaType: d.MediaType, Digest: d.Blob, Size: d.Index.BlobSize, Annotations: annotations}
}
