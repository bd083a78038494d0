// Package exporter writes every cache export, in three stages.
//
//  1. It makes a plan (plan.go) from BuildKit's records, and adds lazylayer's optional parts (additions.go) and what the
//     name already holds (merge.go).
//  2. One loop (cut.go) tries the plan, and cuts it down while it is refused.
//  3. For each attempt, the uploader (upload.go) writes the plan to a [backend.Target].
//
// If another export gets in between, this one starts again from what that has written (race.go).
package exporter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/cachemounts"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/steplist"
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
		sharing, err := parseSharing(attrs)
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
			Exporter: x, uploader: x.newUploader(target), mountOptions: mountOptions, sharing: sharing,
			isMax: attrs["mode"] == "max", plan: plan{isChunked: isUpgraded || attrs["compression"] == compress.Name},
		}
		if e.compression, err = e.chooseCompression(ctx, attrs); err != nil {
			return nil, err
		}
		e.begin(builds.Exporting(ctx))
		return e, nil
	}
}

// export is one cache export of one build.
type export struct {
	*Exporter
	uploader     *uploader
	mountOptions *cachemounts.ExportOptions // nil if the export has no cache mounts
	sharing      sharing
	isMax        bool
	compression  compression.Config
	announced    sync.WaitGroup

	// hasEnded is set once the export has succeeded, or failed for a reason of its own.
	hasEnded atomic.Bool
	// hasFailed is set if the build has. compressUntil is then a deadline.
	hasFailed     bool
	compressUntil time.Time

	id    steplist.Hash
	plan  plan
	steps steplist.List
	// copies has the zstd:chunked blobs, by diff ID, of an upgraded export that stock would have written as gzip.
	copies syncmap.Map[digest.Digest, *solver.Remote]
}

func (e *export) canMerge() bool { return e.plan.isChunked && e.uploader.target.Location != nil }

// merges is true after any failure, because a failed build takes nothing away.
func (e *export) merges() bool { return e.canMerge() && (e.sharing.merges || e.hasFailed) }

func (e *export) begin(build *builds.Build) {
	if e.canMerge() && e.sharing.onFailure && !e.uploader.target.IsNamedByClient {
		builds.StateOf[*exports](build).onFailure.Store(e, struct{}{})
	}
	for _, name := range e.uploader.target.Names {
		if unguarded, ok := name.(backend.Unguarded); ok && e.merges() {
			e.announced.Add(1)
			build.Go(func(ctx context.Context) {
				defer e.announced.Done()
				unguarded.Announce(ctx)
			})
		}
	}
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
	defer func() { e.hasEnded.Store(ctx.Err() == nil) }()
	build, target := builds.Exporting(ctx), e.uploader.target
	e.completePlan(ctx)
	mounts := e.saveMounts(ctx)
	var manifest ocispec.Descriptor
	for _, name := range target.Names {
		var err error
		manifest, err = e.writeTo(ctx, name, mounts)
		if errors.Is(err, backend.ErrTooLarge) { // stock passes, and replaces the cache with one that nothing can import
			backend.Warn(ctx, "the cache is not exported", err)
		} else if err != nil {
			return nil, err
		}
	}
	// A client gets one manifest for all exports, and enters it in the index of a type=local cache.
	if manifest.MediaType == "" || !target.IsNamedByClient && build.CountExports("local") > 0 {
		return nil, nil
	}
	text, err := json.Marshal(manifest)
	return map[string]string{remotecache.ExporterResponseManifestDesc: string(text)}, err
}

func (e *export) saveMounts(ctx context.Context) cachemounts.Export {
	if e.hasFailed {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadlineCause(ctx, e.compressUntil, errors.New("a failed build has no more time for it"))
		defer cancel()
	}
	occasion := cachemounts.Occasion{CanMerge: e.canMerge(), Merges: e.merges(), HasFailed: e.hasFailed, MaxAge: e.sharing.maxAge}
	return cachemounts.Of(builds.Exporting(ctx)).Export(ctx, e.mountOptions, occasion)
}

// report tells the user what the cache lacks, and what has become of each mount.
func (m merging) report(ctx context.Context) {
	const prefix = "the cache is exported without "
	for _, note := range m.notes {
		builds.Tell(ctx, note)
	}
	isOwnMount, losses := map[part]bool{}, make([]error, len(m.plan.mounts))
	for _, mount := range m.plan.mounts {
		isOwnMount[mount.part], losses[mount.number] = !m.mounts.Mounts[mount.number].IsHeld, m.lossOf(mount)
	}
	for _, omitted := range slices.Sorted(maps.Keys(m.leftOut)) {
		if cause := m.leftOut[omitted]; errors.As(cause, new(overLimit)) {
			builds.Tell(ctx, fmt.Sprintf("the cache drops %s: %v", omitted, cause))
		} else if !isOwnMount[omitted] {
			backend.Warn(ctx, prefix+string(omitted), cause)
		}
	}
	parts := m.partsOfBlobs()
	for _, blob := range slices.Sorted(maps.Keys(m.lost)) {
		if of := parts[blob]; of == required {
			backend.Warn(ctx, prefix+"the steps that need layer "+blob.String(), m.lost[blob])
		} else if !isOwnMount[of] {
			backend.Warn(ctx, prefix+"some of "+string(of), m.lost[blob])
		}
	}
	m.mounts.Report(ctx, losses)
}
