package caches

import (
	"context"
	"encoding/json"
	"maps"

	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

// maxProfileBytes bounds what profiles add to a manifest, which every import fetches.
const maxProfileBytes = 256 << 10

// addProfiles annotates each layer with what was read of it here. A layer that
// was not mounted keeps the profile that it was imported with.
func (e *exporter) addProfiles(ctx context.Context, layers []listedLayer) {
	// No importer would take a manifest that profiles had pushed over the limit.
	const envelopeSize = 4 << 10
	room := maxDocumentSize - envelopeSize
	profiles := map[digest.Digest]fetch.Profile{}
	var imported []mountserver.Layer
	for _, layer := range layers {
		delete(layer.desc.Annotations, chunked.ProfileAnnotation)
		encoded, _ := json.Marshal(layer.desc)
		room -= len(layer.chains) * (len(encoded) + len(","))
		blob := layer.desc.Digest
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

	room = min(room, maxProfileBytes)
	for _, layer := range layers {
		profile := profiles[layer.desc.Digest]
		encoded, _ := json.Marshal(map[string]fetch.Profile{chunked.ProfileAnnotation: profile})
		if cost := len(layer.chains) * len(encoded); profile != "" && layer.desc.Annotations != nil && cost <= room {
			layer.desc.Annotations[chunked.ProfileAnnotation] = string(profile)
			room -= cost
		}
	}
}
