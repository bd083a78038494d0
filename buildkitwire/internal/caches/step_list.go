package caches

// This file stores a build's step list in its cache, and hands the lists of imported caches to the explainer.

import (
	"context"
	"errors"
	"net/http"

	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/solver"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

func (i importer) noteFailure(err error) {
	isMissing := errdefs.IsNotFound(err) || ranges.StatusOf(err) == http.StatusNotFound
	explain.Imported(i.builds, explain.Import{Name: builds.CacheName(i.cacheType, i.attributes), IsMissing: isMissing, HasFailed: !isMissing})
}

// noteStepLists passes a cache's step lists to the explainer. It treats a cache without records as missing, because
// that is how buckets and GitHub report a missing cache.
func (i importer) noteStepLists(cache importedCache) {
	imported := explain.Import{Name: builds.CacheName(i.cacheType, i.attributes), IsMissing: true}
	for _, part := range cache.parts {
		hasRecords := part.Keys.Walk(func(string) error { return errors.New("one is enough") }) != nil
		imported.IsMissing = imported.IsMissing && !hasRecords
		imported.StepLists = append(imported.StepLists, part.SelectorsFrom(steplist.AnchorKey)...)
	}
	explain.Imported(i.builds, imported)
}

// exportedSteps collects what a step list needs to know about an export.
type exportedSteps struct {
	isMax  bool
	layers map[digest.Digest][]ocispec.Descriptor // by vertex
	// configSize is an upper bound for the size of the cache's config.
	configSize int
	chains     map[digest.Digest]bool // the layers that configSize includes
}

func newExportedSteps(isMax bool) *exportedSteps {
	const roomForCacheMounts = 64 << 10 // their records are added after the list
	return &exportedSteps{isMax, map[digest.Digest][]ocispec.Descriptor{}, roomForCacheMounts, map[digest.Digest]bool{}}
}

func (s *exportedSteps) add(deps [][]solver.CacheLink, results []solver.CacheExportResult) {
	const recordSize, linkSize, layerSize = 200, 110, 110
	s.configSize += recordSize
	for _, links := range deps {
		s.configSize += len(links) * linkSize
	}
	for _, result := range results {
		if result.Result == nil {
			continue
		} else if result.EdgeVertex != "" && result.EdgeIndex == 0 {
			s.layers[result.EdgeVertex] = result.Result.Descriptors
		}
		var chain digest.Digest
		for _, desc := range result.Result.Descriptors {
			if chain = digest.FromString(chain.String() + desc.Digest.String()); !s.chains[chain] {
				s.chains[chain], s.configSize = true, s.configSize+layerSize
			}
		}
	}
}

// addStepList leaves the list out if it could push the config over the size that an import accepts.
func (e *exporter) addStepList(ctx context.Context) error {
	list := explain.StepList(ctx, e.steps.layers, e.steps.isMax)
	text := list.Encode(compat.MaxCacheDocumentSize - e.steps.configSize)
	if text == "" || len(list.Steps) == 0 {
		return nil
	}
	anchor, _, err := e.Add(compat.RootRecordDigest(steplist.AnchorKey), nil, nil)
	if err == nil {
		_, _, err = e.Add(steplist.RecordDigest, [][]solver.CacheLink{{{Src: anchor, Selector: text}}}, nil)
	}
	return err
}
