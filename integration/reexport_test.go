package integration

// BuildKit silently drops a step from an export if it cannot account for a lazy blob below it.

import (
	"fmt"
	"os"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	newStamp    = "RUN cat /proc/sys/kernel/random/uuid > /stamp\n"
	secondStage = "FROM scratch\nCOPY --from=cached /stamp /\n"
)

func changedStep(n int) string {
	return fmt.Sprintf(`RUN echo %d && echo "stamp $(cat /stamp)"`+"\n", n)
}

// lazyBase converts the base image so that it has indexes, and returns a FROM line for it.
func (s *scene) lazyBase() string {
	convert(s.T, s.ref("base"), s.ref("base"))
	return "FROM " + s.ref("base") + " AS cached\n"
}

// requireNewStepsCached builds a step on an image, and then another step on top of a cache hit.
// Each new step must be a hit for the next daemon.
func (s *scene) requireNewStepsCached(options harness.DaemonOptions, base, end string, flags ...string) {
	for _, steps := range []string{newStamp, newStamp + "RUN touch /on-a-hit\n" + newStamp} {
		first := must(start(s.T, options).Build(base+steps+changedStep(0)+end, flags...))(s.T)
		require.False(s, first.Extracted(), first.Progress)
		requireLazyHit(s.T, must(start(s.T, options).Build(base+steps+changedStep(1)+end, flags...))(s.T), stampOf(s.T, first))
	}
}

func TestStepsBuiltOnLazyLayersAreCached(t *testing.T) {
	t.Parallel()
	for _, attributes := range []string{chunked, usersFlags} {
		for shape, end := range map[string]string{"one stage": "", "two stages": secondStage} {
			t.Run(attributes+", "+shape, func(t *testing.T) {
				s := newScene(t)
				s.requireNewStepsCached(harness.DaemonOptions{}, s.lazyBase(), end, s.cacheFlags(attributes)...)
			})
		}
	}
}

func TestAnEarlierStagesBlobsReachAnotherBackend(t *testing.T) {
	s := newScene(t)
	dir, dockerfile := t.TempDir(), s.lazyBase()+newStamp
	first := must(s.ours().Build(dockerfile+changedStep(0)+secondStage, localFlags(dir, chunked)...))(t)
	require.Contains(t, printed(t, "verify", "oci:"+dir), "its index agrees")
	requireLazyHit(t, must(s.ours().Build(dockerfile+changedStep(1)+secondStage, localFlags(dir, chunked)...))(t), stampOf(t, first))
}

func TestAStageThatWasNotLoadedStaysInTheCache(t *testing.T) {
	s := newScene(t)
	dockerfile, daemon := s.lazyBase()+newStamp, s.ours()
	stamp := stampOf(t, must(daemon.Build(dockerfile+changedStep(0)+secondStage))(t))
	must(daemon.Build(dockerfile+changedStep(0)+secondStage, s.cacheFlags(chunked)...))(t)
	requireLazyHit(t, must(s.ours().Build(dockerfile+changedStep(1)+secondStage, s.importFlags()...))(t), stamp)
}

func TestAStageWhoseBlobHasGoneDoesNotFailTheExport(t *testing.T) {
	s := newScene(t)
	dockerfile, daemon := s.lazyBase()+newStamp, s.ours()
	must(daemon.Build(dockerfile + changedStep(0) + secondStage))(t)
	require.NoError(t, os.Remove(s.registry.BlobPath(must(s.registry.Manifest("base", "latest"))(t).Layers[1].Digest)))
	must(daemon.Build(dockerfile+changedStep(0)+secondStage, harness.ExportFlags(s.ref("other"), chunked)...))(t)
	require.Contains(t, daemon.Log(), "a step is left out of the export")
}

func TestStepsBuiltBehindTheSocketAreCached(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		s.requireNewStepsCached(options, "FROM "+s.ref("base")+"\n", "", s.cacheFlags(manualsFlags)...)
		for _, layer := range s.cacheLayers() {
			require.Equal(s, ocispec.MediaTypeImageLayerZstd, layer.MediaType)
		}
	})
}

// Stock buildkitd always leaves such a stage out of the export. The documented workaround is to build it as a target.
func TestAnEarlierStageBehindTheSocketIsCachedAsATarget(t *testing.T) {
	withEachStock(t, func(s *scene, options harness.DaemonOptions) {
		dockerfile := s.lazyBase() + newStamp
		first := must(start(s.T, options).Build(dockerfile+changedStep(0)+secondStage, append(s.cacheFlags(manualsFlags), "--opt", "target=cached")...))(s.T)
		requireLazyHit(s.T, must(start(s.T, options).Build(dockerfile+changedStep(1)+secondStage, s.importFlags()...))(s.T), stampOf(s.T, first))
	})
}
