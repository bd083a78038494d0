package compat

import (
	"context"
	"errors"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
)

// The keys of BuildKit's database of cache records.
const (
	chainIndex   = "chainid:"
	snapshotKey  = "cache.snapshot"
	blobKey      = "cache.blob"
	layerTypeKey = "cache.layerType"
	// blobOnlyKey is set until BuildKit has extracted the layer. Until then it counts only the blob's size.
	blobOnlyKey = "cache.blobonly"
	// sizeKey saves BuildKit from measuring a record again.
	sizeKey = "snapshot.size"
)

// Record is one of BuildKit's records of a layer. Several can share a snapshot.
type Record struct {
	ID   string
	Blob digest.Digest
	// IsWindows is set for a layer that BuildKit extracts in a way of its own.
	IsWindows bool
}

// RecordsOf returns the records whose snapshot has the given name, which is a chain ID.
func RecordsOf(ctx context.Context, store *metadata.Store, snapshotName string) ([]Record, error) {
	chainID, ok := bksnapshot.ParseLayerSnapshotID(snapshotName)
	if !ok {
		return nil, nil
	}
	items, err := store.Search(ctx, chainIndex+chainID.String(), false)
	items = slices.DeleteFunc(items, func(item *metadata.StorageItem) bool { return storedText(item, snapshotKey) != snapshotName })
	found := make([]Record, len(items))
	for i, item := range items {
		found[i] = Record{ID: item.ID(), Blob: digest.Digest(storedText(item, blobKey)), IsWindows: storedText(item, layerTypeKey) == "windows"}
	}
	return found, err
}

func storedText(item *metadata.StorageItem, key string) (value string) {
	if stored := item.Get(key); stored != nil {
		_ = stored.Unmarshal(&value)
	}
	return value
}

// BlobOf is empty for a step's result that has not been compressed yet.
func BlobOf(record cache.RefMetadata) digest.Digest { return digest.Digest(record.GetString(blobKey)) }

// MarkExtracted tells BuildKit that a layer's snapshot is now a directory, whose size it must count.
func MarkExtracted(record cache.RefMetadata) error {
	return errors.Join(record.ClearValueAndIndex(blobOnlyKey, ""), forgetSize(record))
}

func forgetSize(record cache.RefMetadata) error { return record.ClearValueAndIndex(sizeKey, "") }

// GetWithoutSources opens a record even if it is lazy, for which BuildKit wants to be told
// where each blob of its chain is. The ref can read only blobs that are stored.
func GetWithoutSources(ctx context.Context, records cache.Accessor, id string) (cache.ImmutableRef, error) {
	handlers := cache.DescHandlers{}
	for {
		ref, err := records.Get(ctx, id, nil, cache.NoUpdateLastUsed, handlers)
		missing, _ := errors.AsType[cache.NeedsRemoteProviderError](err)
		known := len(handlers)
		for _, blob := range missing {
			handlers[blob] = &cache.DescHandler{Provider: func(session.Group) content.Provider { return contentutil.NewBuffer() }}
		}
		if len(handlers) == known {
			return ref, err
		}
	}
}
