package integration

import (
	"regexp"
	"slices"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// These tests are about what names or carries an image's layers, beside the image itself.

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

func TestProvenanceAndPlainCachesAfterAHitNameTheImagesLayers(t *testing.T) {
	s := newScene(t)
	s.buildAndStop(s.ours(), s.smallDockerfile(""), append(s.cacheFlags(chunked), pushTo(s.ref("first"))...)...)
	digests := func(layers []ocispec.Descriptor) (all []string) {
		for _, layer := range layers {
			all = append(all, layer.Digest.String())
		}
		return all
	}
	for name, rest := range map[string]string{"all": "", "some": changedStep(0)} {
		s.run(name, func(s *scene) {
			s.buildAndStop(s.ours(), s.smallDockerfile(rest), slices.Concat(s.importFlags(), pushTo(s.ref(name)),
				harness.ExportFlags(s.ref("plain-"+name), "compression=gzip"), []string{"--opt", "attest:provenance=mode=max"})...)
			listed := must(s.registry.Manifest(name, "latest"))(s.T).Manifests
			layers := digests(must(s.registry.Manifest(name, listed[0].Digest.String()))(s.T).Layers)
			require.Equal(s, digests(s.layersOf("first")), layers[:4])
			require.ElementsMatch(s, layers, digests(s.layersOf("plain-"+name)))

			provenance := must(s.registry.Blob(name, must(s.registry.Manifest(name, listed[1].Digest.String()))(s.T).Layers[0]))(s.T)
			var named []string
			for _, match := range regexp.MustCompile(`tar[+.]\w+",\s*"digest":\s*"([^"]+)"`).FindAllSubmatch(provenance, -1) {
				named = append(named, string(match[1]))
			}
			require.ElementsMatch(s, layers, slices.Compact(slices.Sorted(slices.Values(named))))
		})
	}
}
