package caches

import (
	"context"
	"sync"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// importMounts offers the cache mounts in each part of a cache to the builds. It keeps the order of the parts, in which
// a branch's own scope comes first.
func (i importer) importMounts(ctx context.Context, cache importedCache) {
	for _, part := range cache.parts {
		find := func(ctx context.Context, key digest.Digest) (ocispec.Descriptor, locations.Location, bool) {
			if record := compat.RootRecordDigest(key).String(); part.Keys.Exists(record) {
				for _, remote := range remotesOf(ctx, part, record) {
					if len(remote.Descriptors) == 1 {
						return remote.Descriptors[0], *cache.locationOf(remote), true
					}
				}
			}
			return ocispec.Descriptor{}, locations.Location{}, false
		}
		i.manager.Mounts.Import(ctx, i.builds, cachemounts.Cache{
			Type: i.cacheType, Attributes: i.attributes, IsLazy: cache.location != nil, Find: find, Blobs: cache.Blobs,
		})
	}
}

// withMounts wraps writer so that it also exports cache mounts. It returns writer unchanged if options is nil.
func (m *Manager) withMounts(writer remotecache.Exporter, options *cachemounts.ExportOptions) remotecache.Exporter {
	if options == nil {
		return writer
	}
	return &mountsExporter{Exporter: writer, mounts: m.Mounts, options: options}
}

// mountsExporter adds the build's cache mounts to an export. If the export then fails, it retries without them.
type mountsExporter struct {
	remotecache.Exporter
	mounts  *cachemounts.Manager
	options *cachemounts.ExportOptions

	export  *cachemounts.Export
	remotes []*solver.Remote // the mounts' remotes, which the wrapped writer also points to
	failure error            // why the export with mounts failed, if it did
}

// Finalize can be called more than once, like the wrapped writer's Finalize.
func (e *mountsExporter) Finalize(ctx context.Context) (map[string]string, error) {
	if e.export == nil {
		response, err := e.finalizeWithMounts(ctx)
		if err == nil || ctx.Err() != nil || len(e.remotes) == 0 {
			return response, err
		}
		e.failure = err
		for _, remote := range e.remotes {
			remote.Descriptors = nil
		}
	}
	response, err := e.Exporter.Finalize(ctx)
	if err == nil && e.failure != nil {
		e.export.Failed(ctx, e.failure)
	}
	return response, err
}

func (e *mountsExporter) finalizeWithMounts(ctx context.Context) (map[string]string, error) {
	e.export = e.mounts.Export(ctx, e.options)
	for _, record := range e.export.Records {
		remote := &solver.Remote{Descriptors: []ocispec.Descriptor{record.Descriptor}, Provider: record.Provider}
		e.remotes = append(e.remotes, remote)
		if _, _, err := e.Add(compat.RootRecordDigest(record.Key), nil, []solver.CacheExportResult{{Result: remote}}); err != nil {
			return nil, err
		}
	}
	var lost map[digest.Digest]error
	response, err := e.Exporter.Finalize(ctx)
	if err != nil && ctx.Err() == nil {
		if lost = e.dropLostBlobs(ctx); len(lost) > 0 {
			response, err = e.Exporter.Finalize(ctx)
		}
	}
	if err == nil {
		e.export.Succeeded(ctx, lost)
	}
	return response, err
}

// dropLostBlobs removes the mounts whose blobs have been garbage collected, so that the other mounts can still be
// exported.
func (e *mountsExporter) dropLostBlobs(ctx context.Context) map[digest.Digest]error {
	errs := make([]error, len(e.remotes))
	var probes sync.WaitGroup
	for i := range e.remotes {
		probes.Go(func() { errs[i] = e.export.Records[i].Check(ctx) })
	}
	probes.Wait()
	lost := map[digest.Digest]error{}
	for i, err := range errs {
		if err != nil {
			lost[e.export.Records[i].Digest], e.remotes[i].Descriptors = err, nil
		}
	}
	return lost
}
