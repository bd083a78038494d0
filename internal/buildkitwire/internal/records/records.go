// Package records looks into BuildKit's database of cache records, for the facts
// that its interfaces do not pass on. The keys are part of its stored format.
package records

import (
	"context"
	"slices"

	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
)

// Record is one of BuildKit's records of a layer. Several can share a snapshot.
type Record struct {
	ID   string
	Blob digest.Digest
	// IsWindows is set for a layer that BuildKit extracts in a way of its own.
	IsWindows bool
}

// Of returns the records whose snapshot has the given name, which is a chain ID.
func Of(ctx context.Context, store *metadata.Store, snapshotName string) ([]Record, error) {
	chainID, ok := snapshot.ParseLayerSnapshotID(snapshotName)
	if !ok {
		return nil, nil
	}
	items, err := store.Search(ctx, "chainid:"+chainID.String(), false)
	items = slices.DeleteFunc(items, func(item *metadata.StorageItem) bool { return text(item, "cache.snapshot") != snapshotName })
	found := make([]Record, len(items))
	for i, item := range items {
		found[i] = Record{ID: item.ID(), Blob: digest.Digest(text(item, "cache.blob")), IsWindows: text(item, "cache.layerType") == "windows"}
	}
	return found, err
}

func text(item *metadata.StorageItem, key string) (value string) {
	if stored := item.Get(key); stored != nil {
		_ = stored.Unmarshal(&value)
	}
	return value
}
