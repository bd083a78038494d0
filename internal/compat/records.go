package compat

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// The keys of BuildKit's database of cache records.
const (
	chainIndex      = "chainid:"
	blobChainIndex  = "blobchainid:"
	chainKey        = "cache.chainID"
	parentKey       = "cache.parent"
	lowerDiffKey    = "cache.lowerDiffParent"
	upperDiffKey    = "cache.upperDiffParent"
	mergeParentsKey = "cache.mergeParents"
	equalMutableKey = "cache.equalMutable"
	diffIDKey       = "cache.diffID"
	mediaTypeKey    = "cache.mediatype"
	blobSizeKey     = "cache.blobsize"
	snapshotKey     = "cache.snapshot"
	blobKey         = "cache.blob"
	layerTypeKey    = "cache.layerType"
	// blobOnlyKey is set until BuildKit has extracted the layer. While it is set, BuildKit counts only the blob's size.
	blobOnlyKey = "cache.blobonly"
	// sizeKey caches a record's size, so that BuildKit need not measure it again.
	sizeKey = "snapshot.size"
)

// Record is one of BuildKit's records of a layer. Several can share a snapshot.
type Record struct {
	ID string
	// Layer has the diff ID as its only annotation.
	Layer ocispec.Descriptor
	// ParentName is the snapshot name that the parent would have if it had been pulled instead of built here.
	ParentName string
	// IsWindows is set for a Windows layer, which BuildKit extracts differently.
	IsWindows bool
	// IsExtracted is set once BuildKit counts the snapshot's files.
	IsExtracted bool

	chainID string
}

// RecordsOf returns the records whose snapshot has the given name, which is a chain ID.
func RecordsOf(ctx context.Context, store *metadata.Store, snapshotName string) ([]Record, error) {
	chainID, ok := bksnapshot.ParseLayerSnapshotID(snapshotName)
	if !ok {
		return nil, nil
	}
	items, err := store.Search(ctx, chainIndex+chainID.String(), false)
	var found []Record
	for _, item := range items {
		if stored[string](item, snapshotKey) != snapshotName {
			continue
		}
		record := recordOf(item)
		if parent, ok := store.Get(stored[string](item, parentKey)); ok {
			record.ParentName = bksnapshot.LayerSnapshotID(stored[digest.Digest](parent, chainKey))
		}
		found = append(found, record)
	}
	return found, err
}

// RecordsWithBlobs returns all records that have a blob. It leaves their ParentName empty.
func RecordsWithBlobs(store *metadata.Store) (found []Record, err error) {
	items, err := store.All()
	for _, item := range items {
		if stored[string](item, blobKey) != "" {
			found = append(found, recordOf(item))
		}
	}
	return found, err
}

func recordOf(item *metadata.StorageItem) Record {
	return Record{
		ID: item.ID(), chainID: stored[string](item, chainKey),
		IsWindows: stored[string](item, layerTypeKey) == "windows", IsExtracted: !stored[bool](item, blobOnlyKey),
		Layer: ocispec.Descriptor{
			MediaType: stored[string](item, mediaTypeKey), Digest: stored[digest.Digest](item, blobKey),
			Size:        stored[int64](item, blobSizeKey),
			Annotations: map[string]string{labels.LabelUncompressed: stored[string](item, diffIDKey)},
		},
	}
}

// stored returns a record's value for key, or the zero value if the key is missing.
func stored[Value ~string | bool | int64 | []string](item *metadata.StorageItem, key string) (value Value) {
	if found := item.Get(key); found != nil {
		_ = found.Unmarshal(&value)
	}
	return value
}

// Change applies MarkExtracted or ForgetSize, unless the record has gone. It does not open the record.
func (r Record) Change(ctx context.Context, records cache.MetadataStore, change func(cache.RefMetadata) error) error {
	sharing, err := records.Search(ctx, chainIndex+r.chainID, false)
	if i := slices.IndexFunc(sharing, func(other cache.RefMetadata) bool { return other.ID() == r.ID }); i >= 0 {
		return change(sharing[i])
	}
	return err
}

// BlobOf is empty for a step's result that has not been compressed yet.
func BlobOf(record cache.RefMetadata) digest.Digest { return digest.Digest(record.GetString(blobKey)) }

// MarkExtracted tells BuildKit that a layer's snapshot is now a directory, whose size it must count.
func MarkExtracted(record cache.RefMetadata) error {
	return errors.Join(record.ClearValueAndIndex(blobOnlyKey, ""), ForgetSize(record))
}

// ForgetSize makes BuildKit measure a record again.
func ForgetSize(record cache.RefMetadata) error { return record.ClearValueAndIndex(sizeKey, "") }

// OpenWith calls open. If BuildKit reports missing handlers for lazy blobs, it retries with the handlers that
// handlerFor supplies. It merges them with the caller's handlers, because BuildKit uses only the first set among the
// options.
func OpenWith[Ref cache.Ref](options []cache.RefOption, handlerFor func(digest.Digest) *cache.DescHandler,
	open func(...cache.RefOption) (Ref, error),
) (Ref, error) {
	ref, err := open(options...)
	missing, _ := errors.AsType[cache.NeedsRemoteProviderError](err)
	handlers := cache.DescHandlers{}
	for _, blob := range missing {
		if handler := handlerFor(blob); handler != nil {
			handlers[blob] = handler
		}
	}
	if len(handlers) == 0 {
		return ref, err
	}
	for _, option := range options {
		if given, ok := option.(cache.DescHandlers); ok {
			maps.Copy(handlers, given)
		}
	}
	return open(append([]cache.RefOption{handlers}, options...)...)
}

// GetWithoutSources opens a record even if it is lazy. The ref can read only blobs that are stored.
func GetWithoutSources(ctx context.Context, records cache.Accessor, id string) (cache.ImmutableRef, error) {
	nowhere := &cache.DescHandler{Provider: func(session.Group) content.Provider { return contentutil.NewBuffer() }}
	return OpenWith([]cache.RefOption{cache.NoUpdateLastUsed}, func(digest.Digest) *cache.DescHandler { return nowhere },
		func(options ...cache.RefOption) (cache.ImmutableRef, error) {
			return records.Get(ctx, id, nil, options...)
		})
}

// ValuesOfCombined returns a key's value in each of the records that a record merges or compares.
func ValuesOfCombined(store *metadata.Store, record cache.RefMetadata, key string) (values []string) {
	var parents []string
	if merged := record.Get(mergeParentsKey); merged != nil {
		_ = merged.Unmarshal(&parents)
	}
	for _, id := range append(parents, record.GetString(lowerDiffKey), record.GetString(upperDiffKey)) {
		if id == "" {
			continue
		} else if parent, ok := store.Get(id); ok {
			values = append(values, stored[string](parent, key))
		}
	}
	return values
}

// ParentOf returns the ID of a layer's parent record, or "". ok is false for a diff of two other records.
func ParentOf(record cache.RefMetadata) (id string, ok bool) {
	return record.GetString(parentKey), record.GetString(lowerDiffKey) == "" && record.GetString(upperDiffKey) == ""
}
