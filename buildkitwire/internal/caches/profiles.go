package caches

import (
	"encoding/json"
	"time"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// maxProfileBytes limits how much profiles add to a manifest, because every import downloads the manifest.
const maxProfileBytes = 256 << 10

// addProfiles annotates each layer with what steps have read of it, here and in the builds that the imports came from.
func (e *exporter) addProfiles(layers []listedLayer) {
	// Keep the manifest within BuildKit's size limit, or no importer would accept it.
	const envelopeSize, keySize = 4 << 10, len(`,"":""` + chunked.ProfileAnnotation)
	room := compat.MaxCacheDocumentSize - envelopeSize
	for _, listed := range layers {
		delete(listed.desc.Annotations, chunked.ProfileAnnotation)
		encoded, _ := json.Marshal(listed.desc)
		room -= len(listed.chains) * (len(encoded) + len(","))
	}
	if e.manager.Layers != nil {
		e.manager.Layers.AwaitProfiles()
	}
	room = min(room, maxProfileBytes)
	for _, listed := range layers {
		described, _ := e.manager.Locations.Describe(listed.desc.Digest)
		if !described.HasIndex() || listed.desc.Annotations == nil {
			continue
		}
		if profile := profiles.ForExport(string(described.Profile), room/len(listed.chains)-keySize, time.Now()); profile != "" {
			listed.desc.Annotations[chunked.ProfileAnnotation] = profile
			room -= len(listed.chains) * (keySize + len(profile))
		}
	}
}
