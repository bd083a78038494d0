package locations

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/resolver"
	resolverconfig "github.com/moby/buildkit/util/resolver/config"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Repository is a reference, with the registry.insecure attribute that came with it.
type Repository struct {
	Name     reference.Named
	Insecure bool
}

// Key is the same for two references to one repository, whatever their tags.
func (r Repository) Key() string { return r.Name.Name() + " " + strconv.FormatBool(r.Insecure) }

// Registries connects to registries through BuildKit's resolvers, as configured in buildkitd.toml.
type Registries struct {
	configured docker.RegistryHosts
	sessions   *session.Manager

	mu sync.Mutex // guards the transports' settings
}

// NewRegistries returns a Registries for config.
func NewRegistries(config map[string]resolverconfig.RegistryConfig, sessions *session.Manager) *Registries {
	r := &Registries{sessions: sessions}
	r.configured = r.withMoreIdleConnections(resolver.NewRegistryConfig(config))
	return r
}

// Hosts returns the configured registry hosts. The rest of BuildKit must use them too, so that pulls, range
// requests and pushes share open connections.
func (r *Registries) Hosts() docker.RegistryHosts { return r.configured }

// Resolver returns BuildKit's resolver for a repository, with the group's credentials.
func (r *Registries) Resolver(repository Repository, push bool, group session.Group) *resolver.Resolver {
	scope := resolver.ScopeType{Push: push, Insecure: repository.Insecure}
	return resolver.DefaultPool.GetResolver(r.hostsFor(repository), repository.Name.String(), scope, r.sessions, group)
}

func (r *Registries) hostsFor(repository Repository) docker.RegistryHosts {
	if !repository.Insecure {
		return r.configured
	}
	return r.withMoreIdleConnections(resolver.NewRegistryConfig(map[string]resolverconfig.RegistryConfig{
		reference.Domain(repository.Name): {Insecure: new(true), PlainHTTP: new(true)},
	}))
}

// HostsOf returns a location's hosts, logged in with its sessions. It skips disconnected clients, because
// BuildKit would wait five seconds for each. If all have disconnected, it uses the most recent one, whose token
// may still work.
func (r *Registries) HostsOf(ctx context.Context, location Location) docker.RegistryHosts {
	live := slices.DeleteFunc(slices.Clone(location.Sessions), func(id string) bool {
		caller, err := r.sessions.Get(ctx, id, true)
		return err != nil || caller == nil
	})
	if len(live) > 0 {
		return r.Resolver(location.Repository, false, session.NewGroup(live...)).HostsFunc
	}
	last := location.Sessions[:min(len(location.Sessions), 1)]
	return func(domain string) ([]docker.RegistryHost, error) {
		hosts, err := r.Resolver(location.Repository, false, session.NewGroup(last...)).HostsFunc(domain)
		for i := range hosts {
			hosts[i].Authorizer = clientlessAuthorizer{hosts[i].Authorizer}
		}
		return hosts, err
	}
}

// clientlessAuthorizer marks its errors as permanent, because it has no client to ask for a new token.
type clientlessAuthorizer struct{ docker.Authorizer }

func (a clientlessAuthorizer) Authorize(ctx context.Context, request *http.Request) error {
	if err := a.Authorizer.Authorize(ctx, request); err != nil {
		return ranges.Refusal(err)
	}
	return nil
}

// withMoreIdleConnections raises BuildKit's limit of four idle connections per host. With that limit, every
// burst of range requests would repeat the handshakes.
func (r *Registries) withMoreIdleConnections(hosts docker.RegistryHosts) docker.RegistryHosts {
	return func(domain string) ([]docker.RegistryHost, error) {
		found, err := hosts(domain)
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, host := range found {
			// Changing the transport is safe, because every transport passes through here before its first request.
			if t := compat.TransportOf(host.Client); t != nil && t.MaxIdleConnsPerHost < fetch.DefaultConcurrency {
				t.MaxIdleConnsPerHost = fetch.DefaultConcurrency
			}
		}
		return found, err
	}
}
