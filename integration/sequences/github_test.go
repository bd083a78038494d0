package sequences

// With -on-github, the sequences imitate a workflow that uses the action. Each registry cache becomes a gha cache.
// There, stock writes gzip whatever the attributes say, and our daemon upgrades the cache.

import (
	"context"
	"flag"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/moby/buildkit/client"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var onGitHub = flag.Bool("on-github", false, "keep the caches of TestSequences on the stand-in for GitHub's")

func startAzurite(t *testing.T) *harness.Azurite {
	azurite, err := host.StartAzurite(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, azurite.Kill()) })
	return azurite
}

// startGitHub starts a stand-in for GitHub's cache that only this player uses.
func (p *player) startGitHub(ctx context.Context) (stop func(), _ error) {
	storage, err := p.azurite.NewContainer()
	if err == nil {
		_, err = storage.Create(ctx, nil)
	}
	if err != nil {
		return nil, err
	}
	server := httptest.NewServer(harness.NewGitHubCache(storage))
	p.gitHubURL = server.URL
	return server.Close, nil
}

func (p *player) gitHubEntry(c cache, attributes map[string]string) client.CacheOptionsEntry {
	attributes["url_v2"], attributes["scope"] = p.gitHubURL, c.name
	attributes["token"] = harness.GitHubToken(time.Now().Add(time.Hour), harness.GitHubMain)
	return client.CacheOptionsEntry{Type: "gha", Attrs: attributes}
}
