package measure

import (
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// gitHub is the stand-in for GitHub's cache service and its storage, as two hosts behind the link. It holds the
// entries of one contender at a time.
type gitHub struct {
	server  *httptest.Server
	address string
	service *harness.GitHubCache
	storage blockStorage
	// filled has the entries that each first build left, by repository.
	filled map[string][]harness.GitHubEntry
}

func startGitHub(link *harness.Link, dir string) (_ *gitHub, err error) {
	g := &gitHub{storage: blockStorage{dir: dir, blobs: map[string]*blockBlob{}}, filled: map[string][]harness.GitHubEntry{}}
	g.service = harness.NewGitHubCache(&g.storage)
	routes := http.NewServeMux()
	routes.Handle("/twirp/", g.service)
	routes.Handle(blocksPath, &g.storage)
	g.server = httptest.NewServer(routes)
	if g.address, err = link.Relay(g.server.Listener.Addr().String()); err == nil {
		g.storage.address, err = link.Relay(g.server.Listener.Addr().String())
	}
	return g, err
}

// flagsOn replaces the cache's entries, and returns the flags of a build that uses the cache.
func (g *gitHub) flagsOn(entries []harness.GitHubEntry, c Contender) []string {
	g.service.SetEntries(entries)
	cache := harness.GitHubAttributes(g.address, harness.GitHubMain)
	return []string{"--import-cache", cache, "--export-cache", cache + ",mode=max," + c.Export}
}

// layersOf lists the blob entries in the form of a cache manifest.
func layersOf(entries []harness.GitHubEntry) (cache harness.Manifest) {
	for _, entry := range entries {
		if blob, ok := strings.CutPrefix(entry.Key, "buildkit-blob-1-"); ok {
			cache.Layers = append(cache.Layers, ocispec.Descriptor{Digest: digest.Digest(blob), Size: entry.Size})
		}
	}
	return cache
}

// fillGitHub runs a first build.
func (l *Lab) fillGitHub(c Contender, w Workload) (Sample, error) {
	sample, err := l.Build(c, w, l.gitHub.flagsOn(nil, c)...)
	entries := l.gitHub.service.Entries()
	l.gitHub.filled[repository(c, w)], sample.Cache = entries, layersOf(entries)
	return sample, err
}
