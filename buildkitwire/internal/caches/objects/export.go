package objects

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache/remotecache"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/blobs"
)

// exporter writes the blobs, and then the manifest.
type exporter struct {
	*v1.CacheChains
	*uploads
	name    string
	remotes []*solver.Remote // the chains point to these, so leaveOut can edit them
}

func newExporter(name string, store Store, reader *blobs.Reader, scratchDir string) *exporter {
	return &exporter{CacheChains: v1.NewCacheChains(), uploads: newUploads(store, reader, scratchDir), name: name}
}

func (e *exporter) Name() string { return e.name }

// Config returns gzip regardless of the attributes, as in stock. For zstd:chunked, BuildKit gets the config from the
// exporter that wraps this one.
func (*exporter) Config() remotecache.Config {
	return remotecache.Config{Compression: compression.New(compression.Default)}
}

func (e *exporter) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (solver.CacheExporterRecord, bool, error) {
	for _, result := range results {
		if result.Result != nil {
			e.remotes = append(e.remotes, result.Result)
		}
	}
	return e.CacheChains.Add(key, deps, results)
}

// Finalize uploads the blobs and then the manifest. It may be called more than once.
func (e *exporter) Finalize(ctx context.Context) (map[string]string, error) {
	config, layers, err := e.Marshal(ctx)
	if err != nil {
		return nil, err
	}
	lost, err := e.sendAll(ctx, layers)
	if err != nil {
		return nil, err
	}
	if len(lost) > 0 {
		e.leaveOut(ctx, lost)
		return e.Finalize(ctx)
	}
	manifest := Manifest{CacheConfig: *config, Indexes: Indexes{}}
	for i, listed := range manifest.Layers {
		desc := layers[listed.Blob].Descriptor
		if manifest.Layers[i].Annotations, err = annotationsOf(desc); err != nil {
			return nil, err
		}
		manifest.Indexes.Add(desc)
	}
	text, err := json.Marshal(manifest)
	if err != nil {
		return nil, err
	} else if len(text) > MaxManifestSize {
		return nil, fmt.Errorf("the cache's manifest has %d bytes, and the limit is %d", len(text), MaxManifestSize)
	}
	return nil, e.store.WriteManifest(ctx, text)
}

// leaveOut drops the results that need a lost blob. A blob is lost if it was evicted from the cache after the import
// and is not on this machine.
func (e *exporter) leaveOut(ctx context.Context, lost map[digest.Digest]error) {
	for _, remote := range e.remotes {
		if slices.ContainsFunc(remote.Descriptors, func(desc ocispec.Descriptor) bool { return lost[desc.Digest] != nil }) {
			remote.Descriptors = nil
		}
	}
	for blob, cause := range lost {
		caches.Warn(ctx, "the cache is exported without the steps that need layer "+blob.String(), cause)
	}
}
