package fetch

import (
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

// Registry returns a Source for a blob in a repository. Mirrors, TLS and
// credentials are those of hosts. A request that breaks off, stalls or is
// throttled is resumed, until about half a minute has passed without a byte.
func Registry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return retrySource{registrySource{hosts: hosts, repository: repository, blob: blob}, defaultRetryPolicy}
}

// ErrNoRanges means that a registry sends a blob only from its start.
var ErrNoRanges = errors.New("it does not serve ranges")

// StrictRegistry is [Registry] for a caller that can do better than skipping to each
// offset. The first read of a range fails with [ErrNoRanges] if it would have to.
func StrictRegistry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return strictSource{registrySource{hosts: hosts, repository: repository, blob: blob}}
}

type strictSource struct{ registrySource }

func (s strictSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	s.neverSkipsTo = offset // a range that has begun is resumed by any means
	return retrySource{s.registrySource, defaultRetryPolicy}.ReadRange(ctx, offset, length)
}

type registrySource struct {
	hosts        docker.RegistryHosts
	repository   reference.Named
	blob         digest.Digest
	neverSkipsTo int64
}

func (s registrySource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if err := s.blob.Validate(); err != nil {
		return nil, permanentError{err}
	}
	hosts, err := s.hosts(reference.Domain(s.repository))
	if err != nil {
		return nil, permanentError{err}
	}
	ctx = docker.WithScope(ctx, "repository:"+reference.Path(s.repository)+":pull")
	err = permanentError{fmt.Errorf("no host is configured to pull %s from", s.repository.Name())}
	for _, host := range hosts {
		if !host.Capabilities.Has(docker.HostCapabilityPull) {
			continue
		}
		body, hostErr := s.readFrom(ctx, host, offset, length)
		if hostErr == nil {
			return body, nil
		}
		hostErr = fmt.Errorf("registry %s, repository %s: %w", host.Host, reference.Path(s.repository), hostErr)
		if errors.Is(hostErr, ErrNoRanges) {
			return nil, hostErr
		}
		// A host that may yet answer outranks one that has said no.
		if errors.As(err, &permanentError{}) || !errors.As(hostErr, &permanentError{}) {
			err = hostErr
		}
	}
	return nil, err
}

func (s registrySource) readFrom(ctx context.Context, host docker.RegistryHost, offset, length int64) (io.ReadCloser, error) {
	wanted, login := fmt.Sprintf("bytes=%d-%d", offset, offset+length-1), login{authorizer: host.Authorizer}
	for {
		response, err := s.get(ctx, host, wanted, &login)
		if err != nil {
			return nil, err
		}
		if response.StatusCode == http.StatusPartialContent || response.StatusCode == http.StatusOK {
			return s.bodyFrom(response, offset, length)
		}
		redirected := response.Request.URL.Host != host.Host
		refusal := statusError(response, redirected)
		_ = response.Body.Close()
		switch {
		case wanted != "" && refusesRanges(response.StatusCode, redirected):
			wanted = ""
		case redirected: // only the registry may ask for credentials, not where it sent us
			return nil, refusal
		default:
			if err := login.answer(ctx, response, refusal); err != nil {
				return nil, err
			}
		}
	}
}

func (s registrySource) bodyFrom(response *http.Response, offset, length int64) (io.ReadCloser, error) {
	start, err := startOfBody(response, offset, length)
	if err == nil && start == 0 && offset > 0 && offset == s.neverSkipsTo {
		err = permanentError{ErrNoRanges}
	}
	if err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return &skippingBody{ReadCloser: response.Body, skip: offset - start}, nil
}

func (s registrySource) get(ctx context.Context, host docker.RegistryHost, wanted string, login *login) (*http.Response, error) {
	location := url.URL{Scheme: host.Scheme, Host: host.Host, Path: path.Join(host.Path, reference.Path(s.repository), "blobs", s.blob.String())}
	if upstream := reference.Domain(s.repository); host.Host != upstream && host.Host != "registry-1.docker.io" {
		location.RawQuery = url.Values{"ns": {upstream}}.Encode() // tells a mirror whom it stands in for
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return nil, permanentError{err}
	}
	if host.Header != nil {
		request.Header = host.Header.Clone()
	}
	if wanted != "" {
		request.Header.Set("Range", wanted)
	}
	request.Header.Set("Accept-Encoding", "identity")
	if err := login.authorize(ctx, request); err != nil {
		return nil, err
	}
	var client http.Client
	if host.Client != nil {
		client = *host.Client
	}
	client.CheckRedirect = keepCredentialsAtHome
	response, err := client.Do(request)
	return response, withoutURL(err)
}

// keepCredentialsAtHome is stricter than net/http, which trusts subdomains and
// other ports.
func keepCredentialsAtHome(next *http.Request, previous []*http.Request) error {
	const maxRedirects = 10
	if len(previous) >= maxRedirects {
		return permanentError{errors.New("too many redirects")}
	}
	if first := previous[0].URL; next.URL.Host != first.Host || next.URL.Scheme != first.Scheme {
		next.Header.Del("Authorization")
	}
	next.Header.Del("Referer")
	return nil
}

// withoutURL drops the URL from a transport error: a signed one is a secret.
func withoutURL(err error) error {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		err = urlErr.Err
	}
	if err != nil && strings.Contains(err.Error(), "Location header") { // net/http quotes it
		return errors.New("redirected to a URL that is not valid")
	}
	return err
}
