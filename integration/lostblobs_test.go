package integration

import (
	"fmt"
	"net/http"
	"os"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// collectable starts a front of the registry that answers 404 for every blob after lose is called.
func (s *scene) collectable() (address string, lose func()) {
	var isLost atomic.Bool
	return s.faultyFront(onlyWhile(func(r *http.Request) bool { return isLost.Load() && strings.Contains(r.URL.Path, "/blobs/") }, answerWith(http.StatusNotFound))),
		func() { isLost.Store(true) }
}

var unreadSum = digest.FromBytes(harness.Content(2, 8<<20)).Encoded() + "  /base/unread"

func TestALostBlobIsReadFromAnotherImport(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	// The other cache acts as a branch's cache. It has the same blobs, but only the first cache can give a hit.
	s.buildAndStop(s.ours(), s.dockerfile(""), append(s.importFlags(), harness.ExportFlags(s.ref("other"), chunked)...)...)
	front, lose := s.collectable()
	daemon := s.ours()
	build := s.build(daemon, describeRoot+"\n"+readAll(midStep(t, lose)+";"), append(harness.ImportFlags(front+"/cache"), harness.ImportFlags(s.ref("other"))...)...)
	requireLazyHit(t, build, root)
	require.NotContains(t, daemon.Log(), "made again")
}

func TestALostBlobIsMadeAgainFromTheBaseImage(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		// The base image's second layer is the largest here.
		const attributes = "compression=zstd:chunked"
		s.buildAndStop(s.ours(), s.smallDockerfile(""), cache.flags(attributes)...)
		daemon := s.ours()
		build := must(daemon.Build(s.smallDockerfile("RUN "+midStep(s.T, sync.OnceFunc(cache.loseLargest))+"; sha256sum /base/unread"), cache.flags(attributes)...))(s.T)
		b.requireHit(s.T, build, unreadSum)
		require.Equal(s, b.isLazy, strings.Contains(build.Progress, "lazylayer: making layer sha256:"), build.Progress)

		// The export must have restored the lost blob.
		daemon = s.ours()
		b.requireHit(s.T, must(daemon.Build(s.smallDockerfile("RUN sha256sum /base/unread"), cache.importFlags()...))(s.T), unreadSum)
		require.NotContains(s, waysOf(statusOf(s.T, daemon)), "streamed")
	})
}

func TestALostBlobIsMadeAgainFromItsOriginal(t *testing.T) {
	s := newScene(t)
	root := rootOf(t, s.buildAndStop(s.ours(), s.dockerfile(describeRoot), append(s.cacheFlags(chunked), pushTo(s.ref("app"))...)...))
	lose := midStep(t, func() {
		for _, layer := range s.cacheLayers() {
			if layer.Annotations[tocAnnotation] != "" {
				assert.NoError(t, os.Remove(s.registry.BlobPath(layer.Digest)))
			}
		}
	})
	requireLazyHit(t, s.build(s.ours(), readAll(lose+";"), append(s.importFlags(), pushTo(s.ref("app"))...)...), root)
}

func TestNoRetryTextWhereAnotherTryWouldFailToo(t *testing.T) {
	s := newScene(t)
	s.fill(s.ours(), chunked)
	s.pushLazy("lazy", harness.Tar(textFile("file")))
	requireNoText := func(s *scene, daemon *harness.Daemon, dockerfile, cause string, flags ...string) {
		for range 2 {
			build, err := daemon.Build(dockerfile, flags...)
			requireFailure(s.T, build, err, cause)
			require.NotContains(s, build.Progress, retryText)
		}
	}
	for _, c := range []struct {
		image  string
		status int
		cause  string
	}{
		{"base", http.StatusForbidden, "403 Forbidden"}, {"base", http.StatusNotFound, "not found"},
		{"lazy", http.StatusForbidden, "403 Forbidden"}, {"lazy", http.StatusNotFound, "404 Not Found"},
	} {
		s.run(fmt.Sprint(c.image, " ", c.status), func(s *scene) {
			layer := s.layersOf(c.image)[1].Digest.String()
			front := s.faultyFront(onlyWhile(func(r *http.Request) bool { return path.Base(r.URL.Path) == layer }, answerWith(c.status)))
			requireNoText(s, s.ours(), "FROM "+front+"/"+c.image+"\nRUN true", c.cause)
		})
	}
	s.run("the base image has lost the layer too", func(s *scene) {
		front, lose := s.collectable()
		dockerfile := strings.Replace(s.dockerfile("RUN "+midStep(s.T, lose)+"; cat /base/unread"), s.address, front, 1)
		build, err := s.ours().Build(dockerfile, harness.ImportFlags(front+"/cache")...)
		requireFailure(s.T, build, err, "404 Not Found")
		require.NotContains(s, build.Progress, retryText)
	})
	s.run("a filter refuses only the middle of a blob", func(s *scene) {
		big := s.bigLayer()
		front := s.faultyFront(onlyWhile(func(r *http.Request) bool {
			first, last, ok := rangeOf(r, big.Digest)
			return ok && first > big.Size/4 && last < big.Size-100_000
		}, answerWith(http.StatusForbidden)))
		requireNoText(s, s.ours(), s.dockerfile("RUN "+carelessRead), "403 Forbidden", harness.ImportFlags(front+"/cache")...)
	})
}
