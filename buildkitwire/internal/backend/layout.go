package backend

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/moby/buildkit/cache/remotecache"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Layout encodes a cache for a registry or a local directory: a config with the records, and a manifest of the blobs.
type Layout struct{ empty remotecache.ExportableCache }

// ParseLayout interprets the attributes as stock does.
func ParseLayout(attrs map[string]string) (Layout, error) {
	ociTypes, err := BoolAttribute(attrs, "oci-mediatypes", true)
	if err != nil {
		return Layout{}, err
	}
	asImage, err := BoolAttribute(attrs, "image-manifest", ociTypes)
	if err != nil {
		return Layout{}, err
	}
	empty, err := remotecache.NewExportableCache(ociTypes, asImage)
	if err != nil {
		return Layout{}, err
	}
	return Layout{*empty}, nil
}

// WithAnnotations returns a layout whose manifests have these annotations.
func (l Layout) WithAnnotations(annotations map[string]string) Layout {
	l.empty.ExportedManifest.Annotations, l.empty.ExportedIndex.Annotations = annotations, annotations
	return l
}

// ReadLayout is the reverse of [Layout.Encode]. It returns only a version for a manifest that is no sound cache's.
func ReadLayout(manifest Document, readConfig func(ocispec.Descriptor) ([]byte, error)) (sharedcache.Snapshot, error) {
	empty := sharedcache.Snapshot{Version: manifest.Digest.String()}
	var decoded manifests.Manifest
	isSound := json.Unmarshal(manifest.Text, &decoded) == nil
	config, isCache := decoded.CacheConfig()
	isSound = isSound && isCache && config.Digest.Validate() == nil && config.Size >= 0 && config.Size <= compat.MaxCacheDocumentSize
	if !isSound {
		return empty, nil
	}
	text, err := readConfig(config)
	snapshot := sharedcache.Snapshot{Version: empty.Version, Manifest: manifest.Descriptor, Blobs: decoded.Blobs()}
	snapshot.Manifest.MediaType = decoded.MediaType
	if err != nil || config.Digest.Algorithm().FromBytes(text) != config.Digest || json.Unmarshal(text, &snapshot.Config) != nil {
		return empty, err
	}
	return snapshot, nil
}

// Encode implements [Store.Encode].
func (l Layout) Encode(ctx context.Context, listing Listing) (Documents, error) {
	if len(listing.Config.Layers) == 0 {
		return Documents{}, ErrNoLayers
	}
	records, err := json.Marshal(listing.Config)
	if err != nil {
		return Documents{}, err
	}
	config, manifest := NewDocument(cachetypes.CacheConfigMediaTypeV0, records), l.empty
	for _, layer := range listing.Config.Layers {
		manifest.AddCacheBlob(listing.Blobs[layer.Blob].Descriptor)
	}
	manifest.FinalizeCache(ctx)
	manifest.SetConfig(config.Descriptor)
	text, err := manifest.MarshalJSON()
	if max(len(text), len(records)) > compat.MaxCacheDocumentSize {
		return Documents{}, fmt.Errorf("%w: its manifest has %d bytes and its config %d, and the limit for each is %d",
			ErrTooLarge, len(text), len(records), compat.MaxCacheDocumentSize)
	}
	return Documents{NewDocument(manifest.MediaType(), text), config}, err
}
