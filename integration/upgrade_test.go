package integration

import (
	"os"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var upgradingAll = harness.DaemonOptions{Env: []string{"LAZYLAYER_UPGRADE_CACHE=on"}}

// A pipeline that sets no compression must ship gzip, even if a build without an image output exported the cache.
func TestAnUpgradedCacheIsLazyAndShipsGzip(t *testing.T) {
	t.Parallel()
	// Stock ignores the compression attribute of a gha cache.
	for name, attributes := range map[string]string{"registry": "ignore-error=false", "gha": "compression=zstd"} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			cache, dockerfile := backends[name].start(s), s.smallDockerfile(changedStep(0))
			requireGzip := func(repository string) []ocispec.Descriptor {
				t.Helper()
				layers := s.layersOf(repository)
				require.Equal(t, s.layersOf("base"), layers[:2])
				for _, layer := range layers {
					require.Equal(t, ocispec.MediaTypeImageLayerGzip, layer.MediaType)
				}
				return layers[:4]
			}
			daemon := start(t, upgradingAll)
			stamp := stampOf(t, must(daemon.Build(dockerfile, cache.flags(attributes)...))(t))
			s.buildAndStop(daemon, dockerfile, pushTo(s.ref("same-daemon"))...)
			first := requireGzip("same-daemon")

			requireLazyHit(t, s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(1)), cache.flags(attributes)...), stamp)
			for round := range 2 {
				build := s.buildAndStop(start(t, upgradingAll), s.smallDockerfile(changedStep(2+round)), append(cache.flags(attributes), pushTo(s.ref("app"))...)...)
				requireLazyHit(t, build, stamp)
				require.Equal(t, 1, build.TimesDone("lazylayer: 4 layers mounted lazily"), build.Progress)
				require.Equal(t, first, requireGzip("app"))
			}

			// No output has converted the last step's layer to gzip yet.
			// Stock would have made a gzip blob, so the provenance must list a gzip blob too.
			last := s.smallDockerfile(changedStep(9) + "RUN touch /last")
			s.buildAndStop(start(t, upgradingAll), last, cache.flags(attributes)...)
			s.buildAndStop(start(t, upgradingAll), last, append(pushTo(s.ref("attested"), "compression=uncompressed"), "--opt", "attest:provenance=mode=max", "--import-cache", cache.from)...)
			listed := must(s.registry.Manifest("attested", "latest"))(t).Manifests
			image, attestation := must(s.registry.Manifest("attested", listed[0].Digest.String()))(t), must(s.registry.Manifest("attested", listed[1].Digest.String()))(t)
			provenance := string(must(s.registry.Blob("attested", attestation.Layers[0]))(t))
			require.NotContains(t, provenance, "zstd")
			for _, layer := range image.Layers {
				require.Equal(t, ocispec.MediaTypeImageLayerGzip, layer.MediaType)
				require.Contains(t, provenance, layer.Digest.String())
			}
		})
	}
}

func TestAnExportThatNamesGzipIsNotUpgraded(t *testing.T) {
	s := newScene(t)
	daemon := start(t, upgradingAll)
	for _, attributes := range []string{"compression=gzip", "compression-level=9", "oci-mediatypes=false", "force-compression=false"} {
		dir := tempDir(t)
		must(daemon.Build(s.smallDockerfile(""), "--export-cache", "type=local,mode=max,dest="+dir+","+attributes))(t)
		layout := decode[ocispec.Index](t, must(os.ReadFile(dir+"/index.json"))(t))
		manifest := string(must(os.ReadFile(dir + "/blobs/sha256/" + layout.Manifests[0].Digest.Encoded()))(t))
		require.Contains(t, manifest, "gzip", attributes)
		require.NotContains(t, manifest, "zstd", attributes)
	}
}
