package stores

import (
	"net/http"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	dockerconfig "github.com/docker/cli/cli/config"
	"github.com/moby/buildkit/util/resolver"
	resolverconfig "github.com/moby/buildkit/util/resolver/config"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// credentialsLifetime is how long a credential helper's answer is used. Without this limit, a token handler
// would keep its first password forever.
const credentialsLifetime = 10 * time.Minute

// Hosts returns registry hosts that use the credentials in the Docker configuration. config is the [registry]
// section of a buildkitd.toml, and may be nil.
func Hosts(config map[string]resolverconfig.RegistryConfig) docker.RegistryHosts {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = fetch.DefaultConcurrency
	transport.ResponseHeaderTimeout = time.Minute
	client := &http.Client{Transport: transport}
	unconfigured := docker.ConfigureDefaultRegistries(docker.WithClient(client), docker.WithPlainHTTP(docker.MatchLocalhost))

	type reached struct {
		hosts []docker.RegistryHost
		since time.Time
	}
	var mu sync.Mutex
	known := map[string]reached{}
	return func(domain string) ([]docker.RegistryHost, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(known[domain].since) > credentialsLifetime {
			find := unconfigured
			if _, ok := config[domain]; ok {
				find = resolver.NewRegistryConfig(config)
			}
			hosts, err := find(domain)
			if err != nil {
				return nil, err
			}
			for i, host := range hosts {
				hosts[i].Authorizer = ranges.Renewing(func() docker.Authorizer {
					return docker.NewDockerAuthorizer(docker.WithAuthClient(host.Client), docker.WithAuthCreds(dockerCredentials))
				})
			}
			known[domain] = reached{hosts, time.Now()}
		}
		return known[domain].hosts, nil
	}
}

func dockerCredentials(host string) (user, secret string, err error) {
	file, err := dockerconfig.Load("")
	if err != nil {
		return "", "", err
	}
	if host == "registry-1.docker.io" {
		host = "https://index.docker.io/v1/" // the key that docker login uses
	}
	auth, err := file.GetAuthConfig(host)
	if auth.IdentityToken != "" {
		return "", auth.IdentityToken, err
	}
	return auth.Username, auth.Password, err
}
