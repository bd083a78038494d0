package exporter

import (
	"cmp"
	"context"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// InlineByDiffID makes an inline cache keep every step whose layers are in the image, under any compression. BuildKit
// compares blob digests, so it would drop a step whose imported layers are different blobs of the same tars.
func InlineByDiffID(stock remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
		writer, err := stock(ctx, group, attrs)
		if err != nil {
			return nil, err
		}
		return inlineExporter{writer.(compat.InlineExporter), map[digest.Digest]digest.Digest{}}, nil
	}
}

type inlineExporter struct {
	compat.InlineExporter
	diffIDs map[digest.Digest]digest.Digest // by blob
}

func (e inlineExporter) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (
	solver.CacheExporterRecord, bool, error,
) {
	for _, result := range results {
		if result.Result != nil {
			for _, desc := range result.Result.Descriptors {
				e.diffIDs[desc.Digest] = manifests.DiffID(desc)
			}
		}
	}
	return e.InlineExporter.Add(key, deps, results)
}

func (e inlineExporter) ExportForLayers(ctx context.Context, blobs []digest.Digest) ([]byte, error) {
	layers := make([]digest.Digest, len(blobs))
	for i, blob := range blobs {
		layers[i] = cmp.Or(e.diffIDs[blob], blob)
	}
	return e.InlineExporter.ExportForLayers(ctx, layers)
}
