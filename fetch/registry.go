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

type registrySource struct {
	client     *Client
	hosts      docker.RegistryHosts
	repository reference.Named
	blob       digest.Digest
	// givesUpAt is where a strict range starts, unless it is zero.
	givesUpAt int64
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
	location, wanted := s.urlAt(host), fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)
	known := s.client.routeTo(location)
	if s.mayGiveUp(offset) && known.isThrottled() {
		return nil, permanentError{ErrThrottled}
	}
	if storage := known.shortcut(); storage != "" {
		body, err := s.readFromStorage(ctx, host, known, storage, wanted, offset, length)
		if err == nil || ctx.Err() != nil || errors.Is(err, ErrNoRanges) || errors.As(err, &throttledError{}) {
			return body, err
		}
		known.forget(storage)
	}
	for login := (login{authorizer: host.Authorizer}); ; {
		response, err := get(ctx, host, location, wanted, &login)
		if err != nil {
			return nil, err
		}
		if known.note(response, ""); hasBytes(response) {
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

// readFromStorage goes, without credentials, to where the registry last redirected.
func (s registrySource) readFromStorage(ctx context.Context, host docker.RegistryHost, known *route, storage, wanted string, offset, length int64) (io.ReadCloser, error) {
	host.Header = host.Header.Clone()
	host.Header.Del("Authorization")
	response, err := get(ctx, host, storage, wanted, &login{})
	if err != nil {
		return nil, err
	}
	if known.note(response, storage); hasBytes(response) {
		return s.bodyFrom(response, offset, length)
	}
	defer response.Body.Close()
	return nil, statusError(response, true)
}

func (s registrySource) mayGiveUp(offset int64) bool { return offset > 0 && offset == s.givesUpAt }

func (s registrySource) bodyFrom(response *http.Response, offset, length int64) (io.ReadCloser, error) {
	start, err := startOfBody(response, offset, length)
	if err == nil && start == 0 && s.mayGiveUp(offset) {
		err = permanentError{ErrNoRanges}
	}
	if err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return &skippingBody{ReadCloser: response.Body, skip: offset - start}, nil
}

func (s registrySource) urlAt(host docker.RegistryHost) string {
	location := url.URL{Scheme: host.Scheme, Host: host.Host, Path: path.Join(host.Path, reference.Path(s.repository), "blobs", s.blob.String())}
	if upstream := reference.Domain(s.repository); host.Host != upstream && host.Host != "registry-1.docker.io" {
		location.RawQuery = url.Values{"ns": {upstream}}.Encode() // tells a mirror whom it stands in for
	}
	return location.String()
}

func get(ctx context.Context, host docker.RegistryHost, location, wanted string, login *login) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location, nil)
	if err != nil {
		return nil, permanentError{withoutURL(err)}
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
