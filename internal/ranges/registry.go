package ranges

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
)

// Registry identifies a blob in a repository. Hosts supplies the mirrors, TLS settings and credentials.
type Registry struct {
	Hosts      docker.RegistryHosts
	Repository reference.Named
	Blob       digest.Digest
	// MediaType is empty if it is not known.
	MediaType string
}

// RegistryRoutes returns one route for each mirror, followed by the route to the registry itself.
func (c *Client) RegistryRoutes(registry Registry) (routes []Route) {
	domain := reference.Domain(registry.Repository)
	hosts, err := registry.Hosts(domain)
	if err = errors.Join(err, registry.Blob.Validate()); err != nil {
		hosts = nil
	}
	slots := c.slotsOf(domain)
	for _, host := range hosts {
		if host.Capabilities.Has(docker.HostCapabilityPull) {
			name := fmt.Sprintf("registry %s, repository %s", host.Host, reference.Path(registry.Repository))
			id := host.Scheme + " " + name
			route := hostRoute{registry, host, c.UserAgent, c.stateOf(registry.Blob, id)}
			routes = append(routes, Route{Host: "registry " + host.Host, ID: id, Name: name, Open: route.open, slots: slots})
		}
	}
	if len(routes) > 0 {
		return routes
	}
	err = Refusal(cmp.Or(err, errors.New("no host is configured to pull from it")))
	refuse := func(context.Context, Request) (io.ReadCloser, error) { return nil, err }
	return []Route{{ID: registry.Repository.Name(), Name: registry.Repository.Name(), Open: refuse}}
}

type hostRoute struct {
	Registry
	host      docker.RegistryHost
	userAgent string
	state     *routeState
}

func (r hostRoute) open(ctx context.Context, request Request) (io.ReadCloser, error) {
	if request.mayAskForWhole && r.state.isThrottled() {
		return nil, Refusal(ErrThrottled)
	}
	ctx = docker.WithScope(ctx, "repository:"+reference.Path(r.Repository)+":pull")
	wanted, login := request.header(), &login{authorizer: r.host.Authorizer}
	if target := r.state.knownTarget(); target != "" {
		response, err := r.get(ctx, target, wanted, login)
		if err != nil {
			return nil, err
		}
		if r.state.noteResponse(response, true); hasBytes(response) {
			return bodyOf(response, request)
		}
		err = statusError(response, true)
		_ = response.Body.Close()
		if IsTemporaryStatus(response.StatusCode) {
			return nil, err
		}
		r.state.noteRefusedTarget(target)
	}
	for {
		response, err := r.get(ctx, r.url(), wanted, login)
		if err != nil {
			return nil, err
		}
		if r.state.noteResponse(response, false); hasBytes(response) {
			return bodyOf(response, request)
		}
		isElsewhere := response.Request.URL.Host != r.host.Host
		refused := statusError(response, isElsewhere)
		_ = response.Body.Close()
		if wanted != "" && refusesRanges(response.StatusCode, isElsewhere) {
			wanted = ""
		} else if wasRedirected := response.Request.Response != nil; wasRedirected && r.losesTLS(response.Request) {
			return nil, refused // anyone on the network could have written its challenge, which says where to send the password
		} else if err := login.answer(ctx, response, refused); err != nil {
			return nil, err
		}
	}
}

func (r hostRoute) url() string {
	location := url.URL{Scheme: r.host.Scheme, Host: r.host.Host}
	location.Path = path.Join(r.host.Path, reference.Path(r.Repository), "blobs", r.Blob.String())
	if upstream := reference.Domain(r.Repository); r.host.Host != upstream && r.host.Host != "registry-1.docker.io" {
		location.RawQuery = url.Values{"ns": {upstream}}.Encode() // tells a mirror which registry it is mirroring
	}
	return location.String()
}

// get sends one GET with the same headers as containerd, because request filters check them. The only
// difference is that it asks for no compression, which would change the meaning of offsets.
func (r hostRoute) get(ctx context.Context, location, wanted string, login *login) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location, nil)
	if err != nil {
		return nil, Refusal(WithoutURL(err))
	}
	if r.host.Header != nil {
		request.Header = r.host.Header.Clone()
	}
	if request.UserAgent() == "" {
		request.Header.Set("User-Agent", r.userAgent)
	}
	if wanted != "" {
		request.Header.Set("Range", wanted)
	}
	request.Header.Set("Accept", strings.TrimPrefix(r.MediaType+", */*", ", "))
	request.Header.Set("Accept-Encoding", "identity")
	if err := r.authorize(request, login); err != nil {
		return nil, err
	}
	var client http.Client
	if r.host.Client != nil {
		client = *r.host.Client
	}
	client.CheckRedirect = func(next *http.Request, previous []*http.Request) error {
		if err := CheckRedirect(next, previous); err != nil {
			return err
		}
		return r.authorize(next, login)
	}
	response, err := client.Do(request)
	return response, WithoutURL(err)
}

// authorize gives a request the credentials of its own host, as containerd does. Authorizers ignore the scheme.
func (r hostRoute) authorize(request *http.Request, login *login) error {
	if r.losesTLS(request) {
		return nil
	}
	return login.authorize(request)
}

// losesTLS reports whether a request has left a registry with TLS for plain HTTP. An insecure registry is
// configured with TLS but may answer without it, which shows in the request that it has redirected.
func (r hostRoute) losesTLS(request *http.Request) bool {
	if request.URL.Scheme == "https" || r.host.Scheme == "http" {
		return false
	}
	if request.Response == nil {
		return true
	}
	before := request.Response.Request
	return before.URL.Scheme == "https" || before.Header.Get("Authorization") == ""
}

// CheckRedirect limits the number of redirects, and keeps secrets from the next server. net/http would pass the
// credentials on to subdomains, other ports and plain HTTP, and would name the previous URL, which may be signed.
func CheckRedirect(next *http.Request, previous []*http.Request) error {
	const maxRedirects = 10
	if len(previous) >= maxRedirects {
		return Refusal(errors.New("too many redirects"))
	}
	if !IsSameServer(next.URL, previous[0].URL) {
		next.Header.Del("Authorization")
	}
	next.Header.Del("Referer")
	return nil
}

// IsSameServer reports whether two URLs have the same scheme, host and port.
func IsSameServer(a, b *url.URL) bool { return a.Scheme == b.Scheme && a.Host == b.Host }

// WithoutURL removes the URL from a transport error, because a signed URL is a secret.
func WithoutURL(err error) error {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err
	}
	if err != nil && strings.Contains(err.Error(), "Location header") { // net/http quotes the URL in this error
		return badAnswer{errors.New("redirected to a URL that is not valid")}
	}
	return err
}
