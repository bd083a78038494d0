package caches

import (
	"context"
	"encoding/json"
	"maps"

	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// maxProfileBytes bounds what profiles add to a manifest, which every import fetches.
const maxProfileBytes = 256 << 10

// addProfiles annotates each layer with what was read of it here. A layer that
// was not mounted keeps the profile that it was imported with.
func (e *exporter) addProfiles(ctx context.Context, layers []listedLayer) {
	// No importer would take a manifest that profiles had pushed over the limit.
	const envelopeSize = 4 << 10
	room := compat.MaxCacheDocumentSize - envelopeSize
	profiles := map[digest.Digest]fetch.Profile{}
	var imported []layer.Layer
	for _, listed := range layers {
		delete(listed.desc.Annotations, chunked.ProfileAnnotation)
		encoded, _ := json.Marshal(listed.desc)
		room -= len(listed.chains) * (len(encoded) + len(","))
		blob := listed.desc.Digest
		if described, ok := e.manager.Catalog.Describe(blob); ok && described.HasIndex() {
			profiles[blob], imported = described.Profile, append(imported, described.Lazy().Identity())
		}
	}
	if len(imported) > 0 {
		recorded, err := e.manager.Layers.Profiles(ctx, imported)
		if err != nil {
			bklog.G(ctx).Warnf("the cache keeps its old access profiles: %v", err)
		}
		maps.Copy(profiles, recorded)
	}

	room = min(room, maxProfileBytes)
	for _, listed := range layers {
		profile := profiles[listed.desc.Digest]
		encoded, _ := json.Marshal(map[string]fetch.Profile{chunked.ProfileAnnotation: profile})
		if cost := len(listed.chains) * len(encoded); profile != "" && listed.desc.Annotations != nil && cost <= room {
			listed.desc.Annotations[chunked.ProfileAnnotation] = string(profile)
			room -= cost
		}
	}
}
