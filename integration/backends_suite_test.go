package integration

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// backend is one type of cache, as the suite uses it.
type backend struct {
	isLazy bool
	// needsSecret is set if the tests cannot give a daemon credentials of its own.
	needsSecret bool
	// start returns the attributes of an empty cache, and a function that deletes its largest blob.
	start func(s *scene) testCache
}

type testCache struct {
	from, to    string
	loseLargest func()
}

func (c testCache) importFlags() []string { return []string{"--import-cache", c.from} }

// forOneBuild stops the daemon from copying the layers of a type=local cache.
func (c testCache) forOneBuild() testCache {
	c.from = strings.Replace(c.from, "type=local", "type=local,keep-layers=false", 1)
	return c
}

func (c testCache) flags(attributes string) []string {
	return append(c.importFlags(), "--export-cache", c.to+",mode=max,"+attributes)
}

var backends = map[string]backend{
	"registry": {isLazy: true, start: func(s *scene) testCache {
		attributes := "type=registry,ref=" + s.ref("cache")
		return testCache{attributes, attributes, func() { require.NoError(s, os.Remove(s.registry.BlobPath(s.bigLayer().Digest))) }}
	}},
	"local": {isLazy: true, start: func(s *scene) testCache {
		dir := tempDir(s.T)
		return testCache{"type=local,src=" + dir, "type=local,dest=" + dir, func() {
			size := func(path string) int { return int(must(os.Stat(path))(s.T).Size()) }
			require.NoError(s, os.Remove(slices.MaxFunc(must(filepath.Glob(dir+"/blobs/sha256/*"))(s.T), func(a, b string) int { return size(a) - size(b) })))
		}}
	}},
	"s3": {isLazy: true, start: func(s *scene) testCache {
		b := s.startBucket()
		return testCache{b.attributes, b.attributes, func() {
			config := decode[cachetypes.CacheConfig](s.T, []byte(get(s.T, b.urlOf("manifests/buildkit"))))
			largest := slices.MaxFunc(config.Layers, func(a, b cachetypes.CacheLayer) int { return int(a.Annotations.Size - b.Annotations.Size) })
			request := must(http.NewRequest(http.MethodDelete, b.urlOf("blobs/"+largest.Blob.String()), nil))(s.T)
			response := must(http.DefaultClient.Do(request))(s.T)
			require.NoError(s, response.Body.Close())
			require.Equal(s, http.StatusNoContent, response.StatusCode)
		}}
	}},
	"gha":    {isLazy: true, needsSecret: true, start: func(s *scene) testCache { return s.startGitHub().cache(harness.GitHubMain) }},
	"gha v1": {start: startFirstVersion},
	"azblob": {isLazy: true, needsSecret: true, start: func(s *scene) testCache { return s.startAzblob().cache() }},
}

// onEveryBackend runs one test of the suite.
func onEveryBackend(t *testing.T, test func(s *scene, b backend, cache testCache)) {
	t.Parallel()
	for name, b := range backends {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			test(s, b, b.start(s))
		})
	}
}

// requireHit checks for a hit, and that the layers were mounted if and only if the backend is lazy.
func (b backend) requireHit(t *testing.T, build harness.Build, stamp string) {
	t.Helper()
	require.True(t, build.Printed(stamp), build.Progress)
	require.Equal(t, b.isLazy, !build.Extracted(), build.Progress)
}

func TestTheSuiteHasEveryBackend(t *testing.T) {
	t.Parallel()
	source := must(os.ReadFile("../buildkitwire/internal/buildkitd/controller.go"))(t)
	var types []string
	for _, match := range regexp.MustCompile(`"(\w+)": +\w+\.ResolveCacheImporterFunc`).FindAllSubmatch(source, -1) {
		types = append(types, string(match[1]))
	}
	require.ElementsMatch(t, append(types, "gha v1"), slices.Collect(maps.Keys(backends)))
}

func TestEveryBackendGivesHitsBuildAfterBuild(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		stamp := stampOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...)) // the cache does not exist yet
		for round := range 2 {
			daemon := s.ours()
			b.requireHit(s.T, s.build(daemon, changedStep(round), cache.forOneBuild().flags(chunked)...), stamp)
			if report := statusOf(s.T, daemon); b.isLazy {
				require.Equal(s, "lazy lazy lazy lazy", waysOf(report))
				require.Less(s, report.Total.Bytes, int64(2<<20))
			} else {
				require.Equal(s, "extracted extracted extracted extracted", waysOf(report))
			}
			require.NoError(s, daemon.Stop())
		}
		b.requireHit(s.T, s.build(s.ours(), readBig, cache.importFlags()...), "24000000")
	})
}

func TestEveryBackendIsSharedWithStock(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		stamp := stampOf(s.T, s.buildAndStop(s.stock(), s.dockerfile(""), cache.flags(usersFlags)...))
		b.requireHit(s.T, s.buildAndStop(s.ours(), s.dockerfile(changedStep(0)), cache.flags(chunked)...), stamp)
		require.True(s, s.buildAndStop(s.stock(), s.dockerfile(changedStep(1)), cache.flags(usersFlags)...).Printed(stamp))
		b.requireHit(s.T, s.buildAndStop(s.ours(), s.dockerfile(changedStep(2)), cache.importFlags()...), stamp)
	})
}

func TestEveryBackendKeepsAnImagesBlobs(t *testing.T) {
	onEveryBackend(t, func(s *scene, _ backend, cache testCache) {
		flags := append(cache.flags(chunked), pushTo(s.ref("app"))...)
		s.buildAndStop(s.ours(), s.smallDockerfile(""), flags...)
		first := s.layersOf("app")
		for round, options := range []harness.DaemonOptions{{}, lazinessOff} {
			s.buildAndStop(start(s.T, options), s.smallDockerfile(changedStep(round)), flags...)
			require.Equal(s, first, s.layersOf("app")[:4])
		}
	})
}

func TestEveryBackendSurvivesALostBlob(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		lost := stampOf(s.T, s.buildAndStop(s.ours(), s.dockerfile(""), cache.flags(chunked)...))
		daemon := s.ours()
		if b.isLazy {
			build, err := daemon.Build(s.dockerfile("RUN "+midStep(s.T, sync.OnceFunc(cache.loseLargest))+"; "+carelessRead), cache.importFlags()...)
			requireFailure(s.T, build, err, retryText)
		} else {
			cache.loseLargest()
		}
		require.NotEqual(s, lost, stampOf(s.T, s.build(daemon, printStamp, cache.importFlags()...)), "the steps must run again")
	})
}

func TestEveryBackendExplainsAMiss(t *testing.T) {
	onEveryBackend(t, func(s *scene, b backend, cache testCache) {
		causeWith := func(last string, flags []string) string {
			dockerfile := "FROM " + s.ref("base") + "\nRUN head -c 6000000 /dev/urandom > /big\nRUN echo " + last
			build := s.buildAndStop(s.ours(), dockerfile, flags...)
			require.Regexp(s, `in all; fetched .*, sent`, build.Progress)
			return strings.Join(slices.Collect(maps.Values(causesIn(build))), "\n")
		}
		// The client itself drops a type=local cache that does not exist, and says so.
		if cause := causeWith("one", cache.flags(chunked)); !strings.HasPrefix(cache.from, "type=local") {
			require.Regexp(s, "^[^:;]*cache.* was not found$", cause)
		}
		require.Equal(s, `its command has changed; it was "RUN echo" on line 3`, causeWith("two", cache.importFlags()))
		if b.isLazy {
			cache.loseLargest()
			require.Regexp(s, `^the cache lists it, but its blob sha256:\w+ has gone$`, causeWith("two", cache.importFlags()))
		}
	})
}
