package integration

// The caches gha and azblob, on Azurite. GitHub's own service has a stand-in.

import (
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// One Azurite serves all tests, since it takes seconds to start.
var (
	stopAzurite = func() error { return nil }
	azurite     = sync.OnceValues(func() (*harness.Azurite, error) {
		dir, err := host.TempDir()
		if err != nil {
			return nil, err
		}
		server, err := host.StartAzurite(dir)
		if err != nil {
			return nil, errors.Join(err, host.RemoveAll(dir))
		}
		stopAzurite = func() error { return errors.Join(server.Kill(), host.RemoveAll(dir)) }
		return server, nil
	})
)

// azblob is a container, behind the scene's link.
type azblob struct {
	*scene
	harness.AzureContainer
	direct string // Azurite's own address
}

// startAzblob names a container that an export has to make.
func (s *scene) startAzblob() azblob {
	tool(s.T, "node")
	container := must(must(azurite())(s.T).NewContainer())(s.T)
	a := azblob{s, container, container.Address}
	a.Address = must(s.link.Relay(a.direct))(s.T)
	return a
}

// through is the same container behind a front, for the test of s.
func (a azblob) through(s *scene, play fault) azblob {
	a.scene, a.Address = s, s.faultyFrontOf(a.direct, play)
	return a
}

func (a azblob) largest() string {
	sizes := must(a.Sizes())(a.T)
	return slices.MaxFunc(slices.Collect(maps.Keys(sizes)), func(x, y string) int { return int(sizes[x] - sizes[y]) })
}

func (a azblob) cache() testCache {
	return testCache{a.Attributes(), a.Attributes(), func() { require.NoError(a, a.Remove(a.largest())) }}
}

// gitHub is the stand-in for one repository.
type gitHub struct {
	*scene
	*harness.GitHubCache
	storage azblob
	service string // its address
}

func (s *scene) startGitHub() gitHub {
	storage := s.startAzblob()
	must(storage.Create(s.Context(), nil))(s.T)
	return s.gitHubOn(storage, noFault)
}

func (s *scene) gitHubOn(storage azblob, play fault) gitHub {
	g := gitHub{scene: s, GitHubCache: harness.NewGitHubCache(storage.AzureContainer), storage: storage}
	g.service = s.faultyFront(func(w http.ResponseWriter, r *http.Request, _ http.Handler) { play(w, r, g.GitHubCache) })
	return g
}

// through is a copy whose service and storage are behind fronts, for the test of s.
func (g gitHub) through(s *scene, service, storage fault) gitHub {
	copied := s.gitHubOn(g.storage.through(s, storage), service)
	copied.SetEntries(g.Entries())
	return copied
}

func (g gitHub) largest() harness.GitHubEntry {
	return slices.MaxFunc(g.Entries(), func(a, b harness.GitHubEntry) int { return int(a.Size - b.Size) })
}

func (g gitHub) cache(scopes ...harness.GitHubScope) testCache {
	attributes := harness.GitHubAttributes(g.service, scopes...)
	return testCache{attributes, attributes, func() { require.NoError(g, g.Evict(g.largest())) }}
}

// hostedCache returns one cache, with a front of its storage for each call.
type hostedCache func(s *scene, storage fault) testCache

// onBothHosted runs a test on an empty cache of each type.
func onBothHosted(t *testing.T, test func(s *scene, through hostedCache)) {
	t.Parallel()
	t.Run("azblob", func(t *testing.T) {
		s := newScene(t)
		a := s.startAzblob()
		test(s, func(s *scene, storage fault) testCache { return a.through(s, a.signingAgain(storage)).cache() })
	})
	t.Run("gha", func(t *testing.T) {
		s := newScene(t)
		g := s.startGitHub()
		test(s, func(s *scene, storage fault) testCache {
			// The service stays the same, and only its URLs lead elsewhere.
			front := g.storage.through(s, storage).Address
			service := s.faultyFrontOf(g.service, replacing(g.storage.Address, front))
			cache := g.cache(harness.GitHubMain)
			cache.from = harness.GitHubAttributes(service, harness.GitHubMain)
			cache.to = cache.from
			return cache
		})
	})
}
