package integration

// These helpers run the gha and azblob caches on Azurite. GitHub's cache service is emulated.

import (
	"maps"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var azurite = startedOnce(func(dir string) (*harness.Azurite, error) { return host.StartAzurite(dir) })

// azblob is an Azure container that is reached through the scene's link.
type azblob struct {
	*scene
	harness.AzureContainer
	direct string // Azurite's own address
}

// startAzblob returns a container that does not exist yet, so an export has to create it.
func (s *scene) startAzblob() azblob {
	tool(s.T, "node")
	container := must(must(azurite())(s.T).NewContainer())(s.T)
	a := azblob{s, container, container.Address}
	a.Address = must(s.link.Relay(a.direct))(s.T)
	return a
}

// through returns the same container behind a front that injects play. The result belongs to the test of s.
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

// gitHub is the emulated cache service of one repository.
type gitHub struct {
	*scene
	*harness.GitHubCache
	storage azblob
	service string // the service's address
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

// through returns a copy of g whose service and storage are behind fronts. The copy belongs to the test of s.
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

// hostedCache returns the same cache on every call, each time with a new front for the storage.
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
			// Keep the same service, but rewrite the URLs in its responses to point at the front.
			front := g.storage.through(s, storage).Address
			service := s.faultyFrontOf(g.service, replacing(g.storage.Address, front))
			cache := g.cache(harness.GitHubMain)
			cache.from = harness.GitHubAttributes(service, harness.GitHubMain)
			cache.to = cache.from
			return cache
		})
	})
}
