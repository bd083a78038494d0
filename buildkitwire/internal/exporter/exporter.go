// Package exporter writes every cache export, in three stages.
//
//  1. It makes a plan (plan.go) from BuildKit's records, and adds lazylayer's optional parts (additions.go).
//  2. One loop (cut.go) tries the plan, and cuts it down while it is refused.
//  3. For each attempt, the uploader (upload.go) writes the plan to a [backend.Target].
package exporter

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Exporter has what all of the daemon's exports need.
type Exporter struct {
	Backends map[string]backend.Backend // by type
	// Images reaches the repositories of images. It does not retry, because BuildKit's push follows.
	Images     backend.Backend
	Locations  *locations.Table
	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	Store      content.Store
	Mounts     *cachemounts.Manager
	Converter  *compress.Converter
	Upgrade    Upgrade
	ScratchDir string
	// Layers is nil if layers cannot be lazy.
	Layers Layers
}

// Layers is what exports need from the lazy worker.
type Layers interface {
	// AwaitProfiles returns once the profiles have the reads of all steps that have ended.
	AwaitProfiles()
}

// Wrap returns the exporter that BuildKit must use for a type of cache, in place of stock's.
func (x *Exporter) Wrap(cacheType string, stock remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc {
	return func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
		mountOptions, err := x.Mounts.ParseExport(attrs)
		if err != nil {
			return nil, err
		}
		isUpgraded := x.Upgrade.appliesTo(attrs)
		target, err := x.Backends[cacheType].Export(ctx, group, attrs)
		if errors.Is(err, backend.ErrLeftToStock) {
			isUpgraded = false // its layers could not be lazy
			store := stockStore(func(ctx context.Context) (remotecache.Exporter, error) { return stock(ctx, group, attrs) })
			target, err = store.target(ctx)
		}
		if err != nil {
			return nil, err
		}
		e := &export{
			Exporter: x, uploader: newUploader(target, opener{x.Blobs.IsStored, x.ScratchDir}), mountOptions: mountOptions,
			isMax: attrs["mode"] == "max", plan: plan{isChunked: isUpgraded || attrs["compression"] == compress.Name},
		}
		e.compression, err = e.chooseCompression(ctx, attrs)
		return e, err
	}
}

// export is one cache export of one build.
type export struct {
	*Exporter
	uploader     *uploader
	mountOptions *cachemounts.ExportOptions // nil if the export has no cache mounts
	isMax        bool
	compression  compression.Config

	plan plan
	// copies has the zstd:chunked blobs, by diff ID, of an upgraded export that stock would have written as gzip.
	copies syncmap.Map[digest.Digest, *solver.Remote]
}

// chooseCompression returns the compression of the layers that the cache lists for its steps.
func (e *export) chooseCompression(ctx context.Context, attrs map[string]string) (compression.Config, error) {
	target := e.uploader.target
	stocks, err := compression.ParseAttributes(attrs) // fails for zstd:chunked
	if target.IsGzipOnly {
		stocks, err = compression.New(compression.Gzip), nil
	}
	if !e.plan.isChunked {
		return stocks, err
	}
	chunked, err := compress.ParseAttributes(attrs)
	if err != nil {
		return chunked, err
	}
	var sender compress.Sender
	if target.TakesEarlyBlobs {
		sender = e.uploader
	}
	chunked = e.Converter.ForCache(ctx, chunked, e.isMax, sender)
	if attrs["compression"] == compress.Name || stocks.Type != compression.Gzip {
		return chunked, nil
	}
	stocks.Type = &compress.GzipWithCopies{Type: stocks.Type, Chunked: chunked, Offer: e.offerCopies}
	return stocks, nil
}

func (e *export) Name() string { return e.uploader.target.Name }

func (e *export) Config() remotecache.Config { return remotecache.Config{Compression: e.compression} }

// Add makes the results read their lazy blobs through our downloader, so that an error says which blob failed.
func (e *export) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (
	solver.CacheExporterRecord, bool, error,
) {
	results = slices.Clone(results)
	for i := range results {
		results[i].Result = e.Downloader.ForExport(results[i].Result)
	}
	return e.plan.Add(key, deps, results)
}

func (e *export) Finalize(ctx context.Context) (map[string]string, error) {
	mounts, err := e.completePlan(ctx)
	if err != nil {
		return nil, err
	}
	var manifest ocispec.Descriptor
	written, err := writeWhatFits(e.plan, func(p plan) error {
		for {
			desc, err := e.uploader.write(ctx, p)
			if err == nil {
				manifest = desc
			}
			if lost, ok := errors.AsType[lostBlobs](err); !ok || !e.repackMounts(ctx, mounts, lost) {
				return err
			}
		}
	})
	if errors.Is(err, backend.ErrTooLarge) { // stock passes, and replaces the cache with one that nothing can import
		backend.Warn(ctx, "the cache is not exported", err)
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	report(ctx, written, mounts)
	if manifest.MediaType == "" {
		return nil, nil
	}
	text, err := json.Marshal(manifest)
	return map[string]string{remotecache.ExporterResponseManifestDesc: string(text)}, err
}

// report tells the user what the cache lacks, and what has become of each mount.
func report(ctx context.Context, written plan, mounts cachemounts.Export) {
	const prefix = "the cache is exported without "
	isMount, losses := map[part]bool{}, make([]error, len(written.mounts))
	for _, m := range written.mounts {
		isMount[m.part], losses[m.number] = true, written.lossOf(m)
	}
	for _, omitted := range written.optional {
		if cause := written.leftOut[omitted]; cause != nil && !isMount[omitted] {
			backend.Warn(ctx, prefix+string(omitted), cause)
		}
	}
	for _, blob := range slices.Sorted(maps.Keys(written.lost)) {
		if of, _ := written.partOf(blob); of == required {
			backend.Warn(ctx, prefix+"the steps that need layer "+blob.String(), written.lost[blob])
		} else if !isMount[of] {
			backend.Warn(ctx, prefix+"some of "+string(of), written.lost[blob])
		}
	}
	mounts.Report(ctx, losses)
}
