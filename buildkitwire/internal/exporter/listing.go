package exporter

// This file turns what is left of a plan into the records and blobs that a store writes.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// listing returns what is left of the plan.
func (p plan) listing(ctx context.Context) (backend.Listing, error) {
	if marks := p.unstoredSteps(); !p.isChunked && len(marks) > 0 {
		p.records = slices.Clip(p.records)
		p.addText(required, sharedcache.AnchorKey, sharedcache.UnstoredRecord, sharedcache.Summary{Unstored: marks}.Encode())
	}
	listing, err := p.ownListing(ctx)
	if err == nil && p.summary != nil {
		listing.Config, err = p.withHeldBuilds(listing.Config)
	}
	if err != nil {
		return backend.Listing{}, err
	}
	for _, layer := range listing.Config.Layers {
		listed, isOwn := listing.Blobs[layer.Blob]
		if !isOwn {
			listed.Descriptor = p.held[layer.Blob]
		}
		listed.Descriptor = p.annotated(listed.Descriptor)
		listing.Blobs[layer.Blob] = listed
	}
	return listing, nil
}

// ownBuild returns the build's own share of the cache.
func (p plan) ownBuild(ctx context.Context) (sharedcache.Build, error) {
	p.mounts = nil
	listing, err := p.ownListing(ctx)
	if err != nil {
		return sharedcache.Build{}, err
	}
	contents, err := sharedcache.Parse(listing.Config)
	own := contents.LatestOf("")
	own.Summary = *p.summary
	return own, err
}

// unstoredSteps adds the steps whose mounts the server refuses. A failed build leaves that finding to the next one, which
// may do with less.
func (p plan) unstoredSteps() []steplist.Hash {
	marks := slices.Clone(p.unstored)
	for _, m := range p.mounts {
		if isRefusal(p.lossOf(m)) && (p.summary == nil || !p.summary.HasFailed) {
			marks = append(marks, m.ran...)
		}
	}
	slices.Sort(marks)
	return marks
}

func (p plan) withHeldBuilds(config cachetypes.CacheConfig) (cachetypes.CacheConfig, error) {
	contents, err := sharedcache.Parse(config)
	own := contents.LatestOf("")
	if p.leftOut[summaryPart] == nil {
		own.Summary, contents.Exports = *p.summary, p.exports
		own.Unstored = p.unstoredSteps()
	}
	contents.Builds = []sharedcache.Build{own.WithStepList(own.StepList())}
	// A blob that the build has failed to send may still be there for the others.
	isMissing := func(blob digest.Digest) bool {
		return errors.Is(p.lost[blob], errGone) || ranges.IsRefusal(p.lost[blob]) || p.held[blob].Digest == ""
	}
	for _, b := range p.builds {
		if p.leftOut[stepListPart] != nil {
			b.Build = b.WithStepList("")
		}
		if p.leftOut[b.part] == nil && !slices.ContainsFunc(b.blobs, isMissing) {
			contents.Builds = append(contents.Builds, b.Build)
		}
	}
	return contents.Config(), err
}

// ownListing lacks the other builds. BuildKit's own code merges and sorts the records, as it does for stock.
func (p plan) ownListing(ctx context.Context) (backend.Listing, error) {
	records, err := p.withMountRecords()
	if err != nil {
		return backend.Listing{}, err
	}
	chains, added := v1.NewCacheChains(), make([]solver.CacheExporterRecord, len(records))
	for i, r := range records {
		if p.leftOut[r.part] != nil || r.isDropped {
			continue
		}
		deps := make([][]solver.CacheLink, len(r.inputs))
		for j, links := range r.inputs {
			for _, l := range links {
				deps[j] = append(deps[j], solver.CacheLink{Src: added[l.record], Selector: l.selector})
			}
		}
		isLost := func(result solver.CacheExportResult) bool { return p.lossIn(result) != nil }
		added[i], _, err = chains.Add(r.key, deps, slices.DeleteFunc(slices.Clone(r.results), isLost))
		if err != nil {
			return backend.Listing{}, err
		}
	}
	config, blobs, err := chains.Marshal(ctx)
	if err != nil {
		return backend.Listing{}, err
	}
	return backend.Listing{Config: *config, Blobs: blobs, IsChunked: p.isChunked}, nil
}

func (p plan) withMountRecords() ([]record, error) {
	isWritten := map[part]bool{}
	for _, m := range p.mounts {
		isWritten[m.part] = p.lossOf(m) == nil
	}
	kept := slices.DeleteFunc(slices.Clone(p.mounts), func(m mount) bool { return !isWritten[m.part] || isWritten[m.replacedBy] })
	if len(kept) == 0 {
		return p.records, nil
	}
	table, err := p.tableOf(kept)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrTooLarge, err)
	}
	all := append(slices.Clone(p.records), table)
	for _, m := range kept {
		all = append(all, m.records...)
	}
	return all, nil
}

func (p plan) annotated(desc ocispec.Descriptor) ocispec.Descriptor {
	if !p.isChunked {
		return desc
	} else if annotations, ok := p.annotations[desc.Digest]; ok {
		desc.Annotations = annotations
	}
	desc.Annotations = maps.Clone(desc.Annotations)
	delete(desc.Annotations, chunked.ProfileAnnotation)
	if p.leftOut[indexesPart] != nil && chunked.Is(desc) {
		return chunked.Announce(desc, nil)
	} else if profile := p.profiles[desc.Digest]; profile != "" && p.leftOut[profilesPart] == nil {
		desc.Annotations[chunked.ProfileAnnotation] = profile
	}
	return desc
}
