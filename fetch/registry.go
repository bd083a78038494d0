package fetch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
)

// Registry returns a Source for a blob in a repository. Mirrors, TLS and
// credentials are those of hosts. A request that breaks off, stalls or is
// throttled is resumed, until about half a minute has passed without a byte.
func Registry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return retrySource{registrySource{hosts, repository, blob}, defaultRetryPolicy}
}

type registrySource struct {
	hosts      docker.RegistryHosts
	repository reference.Named
	blob       digest.Digest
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
		// A host that may yet answer outranks one that has said no.
		if errors.As(err, &permanentError{}) || !errors.As(hostErr, &permanentError{}) {
			err = fmt.Errorf("registry %s, repository %s: %w", host.Host, reference.Path(s.repository), hostErr)
		}
	}
	return nil, err
}

func (s registrySource) readFrom(ctx context.Context, host docker.RegistryHost, offset, length int64) (io.ReadCloser, error) {
	const maxChallenges = 3
	var challenges []*http.Response
	for {
		response, err := s.get(ctx, host, offset, length)
		if err != nil {
			return nil, err
		}
		switch response.StatusCode {
		case http.StatusPartialContent, http.StatusOK:
			return bodyFrom(response, offset)
		}
		redirected := response.Request.URL.Host != host.Host
		refusal := statusError(response, redirected)
		_ = response.Body.Close()
		// Only the registry may ask for credentials, not where it sent us.
		if response.StatusCode != http.StatusUnauthorized || redirected || host.Authorizer == nil || len(challenges) == maxChallenges {
			return nil, refusal
		}
		challenges = append(challenges, response) //nolint:bodyclose // closed above
		if err := host.Authorizer.AddResponses(ctx, challenges); err != nil {
			return nil, fmt.Errorf("%w: %w", refusal, withoutURL(err))
		}
	}
}

func (s registrySource) get(ctx context.Context, host docker.RegistryHost, offset, length int64) (*http.Response, error) {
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
	request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
	request.Header.Set("Accept-Encoding", "identity")
	if host.Authorizer != nil {
		if err := host.Authorizer.Authorize(ctx, request); err != nil {
			return nil, fmt.Errorf("authorizing: %w", withoutURL(err))
		}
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

// bodyFrom returns the body from offset on, even if the server sent more.
func bodyFrom(response *http.Response, offset int64) (io.ReadCloser, error) {
	var start int64
	if response.StatusCode == http.StatusPartialContent {
		contentRange := response.Header.Get("Content-Range")
		if _, err := fmt.Sscanf(strings.ToLower(contentRange), "bytes %d-", &start); err != nil || start < 0 || start > offset {
			_ = response.Body.Close()
			return nil, fmt.Errorf("asked for bytes from %d, got Content-Range %.100q", offset, contentRange)
		}
	}
	return &skippingBody{ReadCloser: response.Body, skip: offset - start}, nil
}

// skippingBody drops unwanted bytes a Read at a time, so that a long skip shows
// as progress and not as a stall.
type skippingBody struct {
	io.ReadCloser
	skip int64
}

func (b *skippingBody) Read(dest []byte) (int, error) {
	if b.skip == 0 {
		return b.ReadCloser.Read(dest)
	}
	n, err := io.CopyN(io.Discard, b.ReadCloser, min(b.skip, 64<<10))
	b.skip -= n
	return 0, err
}

// statusError keeps the registry's own message, and says whether to try again.
func statusError(response *http.Response, redirected bool) error {
	code := response.StatusCode
	err := fmt.Errorf("%d %s", code, http.StatusText(code))
	var body struct{ Errors []struct{ Message string } }
	if json.NewDecoder(io.LimitReader(response.Body, 16<<10)).Decode(&body) == nil && len(body.Errors) > 0 && !redirected {
		err = fmt.Errorf("%w: %.200q", err, body.Errors[0].Message)
	}
	switch {
	case code == http.StatusTooManyRequests || code == http.StatusRequestTimeout || code >= http.StatusInternalServerError:
		return throttledError{err, retryAfter(response.Header.Get("Retry-After"))}
	case redirected && code != http.StatusNotFound:
		return fmt.Errorf("after a redirect: %w", err) // asking again gets a fresh signed URL
	default:
		return permanentError{err}
	}
}

func retryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return time.Until(date)
	}
	return 0
}
