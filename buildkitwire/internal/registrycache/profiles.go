package registrycache

import (
	"context"
	"encoding/json"
	"maps"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/fetch"
)

// maxProfileBytes bounds what profiles add to a manifest, which every import fetches.
const maxProfileBytes = 256 << 10

// addProfiles annotates each layer with what was read of it here. A layer that
// was not mounted keeps the profile that it was imported with.
func (e *exporter) addProfiles(ctx context.Context, config *cachetypes.CacheConfig, layers v1.DescriptorProvider) {
	profiles := map[digest.Digest]fetch.Profile{}
	var imported []mountserver.Layer
	for blob, layer := range layers {
		layer.Descriptor.Annotations = maps.Clone(layer.Descriptor.Annotations)
		delete(layer.Descriptor.Annotations, chunked.ProfileAnnotation)
		layers[blob] = layer
		if described, ok := e.backend.Catalog.Describe(blob); ok && described.Layer(blob).IsLazy() {
			profiles[blob], imported = described.Profile, append(imported, mountserver.Layer{Blob: blob, Index: described.Index})
		}
	}
	if len(imported) > 0 {
		recorded, err := e.backend.Layers.Profiles(ctx, imported)
		if err != nil {
			bklog.G(ctx).Warnf("the cache keeps its old access profiles: %v", err)
		}
		maps.Copy(profiles, recorded)
	}

	// No importer would take a manifest that profiles had pushed over the limit.
	const envelopeSize = 4 << 10
	room, listings := maxDocumentSize-envelopeSize, map[digest.Digest]int{}
	for _, layer := range config.Layers {
		encoded, _ := json.Marshal(layers[layer.Blob].Descriptor)
		room -= len(encoded) + len(",")
		listings[layer.Blob]++
	}
	room = min(room, maxProfileBytes)
	for _, layer := range config.Layers {
		profile, annotations := profiles[layer.Blob], layers[layer.Blob].Descriptor.Annotations
		delete(profiles, layer.Blob)
		encoded, _ := json.Marshal(map[string]fetch.Profile{chunked.ProfileAnnotation: profile})
		if cost := listings[layer.Blob] * len(encoded); profile != "" && annotations != nil && cost <= room {
			annotations[chunked.ProfileAnnotation] = string(profile)
			room -= cost
		}
	}
}
