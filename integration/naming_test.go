package integration

import (
	"regexp"
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// These tests cover the other places that list or store an image's layers: inline caches, plain caches and provenance.

func TestAnInlineCacheAfterAHitHasEveryStep(t *testing.T) {
	s := newScene(t)
	for name, attributes := range map[string][]string{"plain": nil, "forced": {"compression=gzip", "force-compression=true"}} {
		s.run(name, func(s *scene) {
			flags := slices.Concat(harness.CacheFlags(s.ref("cache-"+name), chunked), []string{"--export-cache", "type=inline"}, pushTo(s.ref(name), attributes...))
			later := laterStampOf(s.buildAndStop(s.ours(), s.smallDockerfile(laterStamp+changedStep(0)), flags...))
			for _, last := range []int{0, 1} { // a hit on every step, and then on all but the last
				s.buildAndStop(s.ours(), s.smallDockerfile(laterStamp+changedStep(last)), flags...)
				build := s.buildAndStop(s.ours(), s.smallDockerfile(laterStamp+`RUN echo "later $(cat /later)"`), harness.ImportFlags(s.ref(name))...)
				require.True(s, build.Printed(later), build.Progress)
			}
		})
	}
}

var withProvenance = []string{"--opt", "attest:provenance=mode=max"}

// layersAndProvenanceOf returns an image's layers, and the layers that its provenance lists.
func (s *scene) layersAndProvenanceOf(repository string) (layers, named []digest.Digest) {
	listed := must(s.registry.Manifest(repository, "latest"))(s.T).Manifests
	attestations := must(s.registry.Manifest(repository, listed[1].Digest.String()))(s.T)
	provenance := must(s.registry.Blob(repository, attestations.Layers[0]))(s.T)
	for _, match := range regexp.MustCompile(`tar[+.]\w+",\s*"digest":\s*"([^"]+)"`).FindAllSubmatch(provenance, -1) {
		named = append(named, digest.Digest(match[1]))
	}
	slices.Sort(named)
	return digestsOf(must(s.registry.Manifest(repository, listed[0].Digest.String()))(s.T).Layers), slices.Compact(named)
}

func TestProvenanceAndPlainCachesAfterAHitNameTheImagesLayers(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.cacheFlags(chunked), pushTo(s.ref("first"))...)...)
	for name, rest := range map[string]string{"all": "", "some": changedStep(0)} {
		s.run(name, func(s *scene) {
			s.buildAndStop(s.ours(), s.smallDockerfile(rest), slices.Concat(s.importFlags(), pushTo(s.ref(name)),
				harness.ExportFlags(s.ref("plain-"+name), "compression=gzip"), withProvenance)...)
			layers, named := s.layersAndProvenanceOf(name)
			require.Equal(s, digestsOf(s.layersOf("first")), layers[:4])
			require.ElementsMatch(s, layers, digestsOf(s.layersOf("plain-"+name)))
			require.ElementsMatch(s, layers, named)
		})
	}
}

func TestProvenanceAfterAHitOnALazyImageNamesTheShippedBase(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(pushTo(s.ref("lazy"), "compression=zstd:chunked"), "--export-cache", "type=inline")...)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), slices.Concat(harness.ImportFlags(s.ref("lazy")), pushTo(s.ref("app")), withProvenance)...)
	layers, named := s.layersAndProvenanceOf("app")
	require.Equal(t, digestsOf(s.layersOf("base")), layers[:2])
	require.ElementsMatch(t, layers, named)
}

// A cache's blobs have shared frames, so a zstd:chunked image compresses those layers again.
func TestProvenanceNamesTheLayersOfAChunkedImageAfterAHit(t *testing.T) {
	s := newScene(t)
	earlier := s.ours()
	must(earlier.Build(s.smallDockerfile(""), s.cacheFlags(chunked)...))(t)
	for name, daemon := range map[string]*harness.Daemon{"imported": s.ours(), "kept": earlier} {
		output := []string{"--output", "type=image,push=true,name=" + s.ref(name) + "," + chunked}
		must(daemon.Build(s.smallDockerfile(""), slices.Concat(s.importFlags(), withProvenance, output)...))(t)
		layers, named := s.layersAndProvenanceOf(name)
		require.Subset(t, named, layers[2:], name) // as in stock, the base's layers keep their names from before the conversion
	}
}
