package history

import (
	"maps"
	"slices"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// The bundle uses buildx's format.
const (
	recordMediaType     = "application/vnd.buildkit.historyrecord.v0"
	refAnnotation       = "vnd.buildkit.history.reference"
	mediaTypeAnnotation = "vnd.export-build.descriptor.mediatype"
)

type role string

const (
	roleTrace       role = "trace"
	roleLog         role = "log"
	roleAttestation role = "attestation"
	roleResult      role = "result"
	roleError       role = "error"
)

// part is a blob of a record, as the bundle lists it.
type part struct {
	ref  string
	role role
	blob ocispec.Descriptor
}

// partsOf returns a record's blobs without duplicates, in the order of the layers in the record's manifest.
func partsOf(record *record) (parts []part) {
	add := func(role role, stored *controlapi.Descriptor) {
		blob := ocispec.Descriptor{
			MediaType: stored.GetMediaType(), Digest: digest.Digest(stored.GetDigest()),
			Size: stored.GetSize(), Annotations: stored.GetAnnotations(),
		}
		if stored == nil || slices.ContainsFunc(parts, func(p part) bool { return p.blob.Digest == blob.Digest }) {
			return
		}
		if role == roleResult { // hide the media type, so that an image's layers are not exported too
			blob.Annotations = map[string]string{}
			maps.Copy(blob.Annotations, stored.GetAnnotations())
			blob.Annotations[mediaTypeAnnotation], blob.MediaType = blob.MediaType, "application/json"
		}
		parts = append(parts, part{record.GetRef(), role, blob})
	}
	addResult := func(result *controlapi.BuildResultInfo) {
		for _, attestation := range result.GetAttestations() {
			add(roleAttestation, attestation)
		}
		for _, exporter := range slices.Sorted(maps.Keys(result.GetResults())) {
			add(roleResult, result.GetResults()[exporter])
		}
	}
	add(roleTrace, record.GetTrace())
	add(roleLog, record.GetLogs())
	addResult(record.GetResult())
	add(roleError, record.GetExternalError())
	for _, platform := range slices.Sorted(maps.Keys(record.GetResults())) {
		addResult(record.GetResults()[platform])
	}
	return parts
}

// config is a record as the bundle holds it.
type config struct {
	*controlapi.BuildHistoryRecord
	DefaultPlatform string
	buildxState
}

// describe adds a manifest for each record, and an index if there are several records. It returns the top descriptor.
func describe(blobs *spool, records []*record, platform string) (ocispec.Descriptor, error) {
	version := specs.Versioned{SchemaVersion: 2}
	index := ocispec.Index{Versioned: version, MediaType: ocispec.MediaTypeImageIndex}
	for _, record := range records {
		scrubRecord(record)
		stored, err := blobs.addDocument(recordMediaType, config{record, platform, readBuildxState(record.GetRef())})
		if err != nil {
			return stored, err
		}
		manifest := ocispec.Manifest{Versioned: version, MediaType: ocispec.MediaTypeImageManifest, Config: stored}
		for _, p := range partsOf(record) {
			manifest.Layers = append(manifest.Layers, p.blob)
		}
		entry, err := blobs.addDocument(manifest.MediaType, manifest)
		if err != nil || len(records) == 1 {
			return entry, err
		}
		entry.Annotations = map[string]string{refAnnotation: record.GetRef()}
		index.Manifests = append(index.Manifests, entry)
	}
	return blobs.addDocument(index.MediaType, index)
}
