package images

import (
	"context"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// InspectedMount is a RUN --mount=type=cache that a cache holds.
type InspectedMount struct {
	ID    string            `json:"id"`
	Start storedmount.Start `json:"start,omitzero"`
	// Files and Size describe the mount's contents as a step sees them.
	Files int   `json:"files"`
	Size  int64 `json:"size"`
	// StoredSize is the total size of Blobs, which holds the listing and then the packs.
	StoredSize int64           `json:"storedSize"`
	Blobs      []digest.Digest `json:"blobs"`
	// Used is when a step last opened the mount.
	Used time.Time `json:"used"`
}

// inspectMounts describes a cache's mounts. It downloads only the table of mounts.
func inspectMounts(ctx context.Context, layers []layer) (found []InspectedMount, _ error) {
	for _, l := range layers {
		if l.Annotations[manifests.CacheMountAnnotation] != storedmount.TableRole {
			continue
		}
		source := func(digest.Digest) fetch.Source { return l.source }
		mounts, err := storedmount.FetchTable(ctx, storedmount.BlobOf(l.Descriptor), source)
		if err != nil {
			return nil, err
		}
		for _, stored := range mounts {
			mount := InspectedMount{ID: stored.AsTyped(), Start: stored.Start, Files: stored.Files, Size: stored.Size}
			mount.Used = stored.Used
			for _, blob := range stored.Blobs() {
				mount.Blobs, mount.StoredSize = append(mount.Blobs, blob.Digest), mount.StoredSize+blob.Size
			}
			found = append(found, mount)
		}
	}
	return found, nil
}
