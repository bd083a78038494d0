package locations

import (
	"testing"

	"github.com/distribution/reference"
	resolverconfig "github.com/moby/buildkit/util/resolver/config"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestEveryKindOfRegistryKeepsItsConnections(t *testing.T) {
	registries := NewRegistries(map[string]resolverconfig.RegistryConfig{"tuned.test": {Mirrors: []string{"mirror.test"}}}, nil)
	for _, c := range []struct {
		domain   string
		insecure bool
	}{{"plain.test", false}, {"tuned.test", false}, {"plain.test", true}} {
		name, err := reference.ParseNormalizedNamed(c.domain + "/app")
		require.NoError(t, err)
		hosts, err := registries.hostsFor(Repository{name, c.insecure})(c.domain)
		require.NoError(t, err)
		require.NotEmpty(t, hosts)
		for _, host := range hosts {
			require.Equal(t, fetch.DefaultConcurrency, compat.TransportOf(host.Client).MaxIdleConnsPerHost, "%+v", c)
		}
	}
}
