package registry

// streamBlob uploads a blob that may still be growing, in one PATCH request as docker push does. containerd's pusher
// cannot do this, because it needs the digest first. A registry needs the digest only at the end.

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"path"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/version"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

func streamBlob(ctx context.Context, hosts docker.RegistryHosts, name reference.Named, blob *compress.Blob) error {
	all, err := hosts(reference.Domain(name))
	i := slices.IndexFunc(all, func(host docker.RegistryHost) bool { return host.Capabilities.Has(docker.HostCapabilityPush) })
	if i < 0 {
		return errors.Join(err, errors.New("no host takes pushes"))
	}
	host := pushHost(all[i])
	ctx = docker.WithScope(ctx, "repository:"+reference.Path(name)+":pull,push")
	blobs := url.URL{Scheme: host.Scheme, Host: host.Host, Path: path.Join("/", host.Path, reference.Path(name), "blobs")}
	isThere := func(ctx context.Context) bool {
		desc, isWhole := blob.Descriptor()
		if !isWhole {
			return false
		}
		_, err := host.ask(ctx, http.MethodHead, blobs.JoinPath(desc.Digest.String()), nil)
		return err == nil
	}
	if isThere(ctx) {
		return nil
	}
	// A step often produces a layer that the registry already has. In that case, cancel the upload as soon as the
	// digest is known.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if _, isWhole := blob.Descriptor(); !isWhole {
		go func() {
			if _, err := blob.Await(ctx, math.MaxInt64); err == nil && isThere(ctx) {
				cancel(errIsThere)
			}
		}()
	}
	if err := host.upload(ctx, &blobs, blob); !errors.Is(context.Cause(ctx), errIsThere) {
		return err
	}
	return nil
}

var errIsThere = errors.New("the registry has the blob")

type pushHost docker.RegistryHost

func (h pushHost) upload(ctx context.Context, blobs *url.URL, blob *compress.Blob) error {
	session, err := h.ask(ctx, http.MethodPost, blobs.JoinPath("uploads/"), nil)
	if err != nil {
		return err
	}
	body := bufio.NewReaderSize(blob.Reader(ctx), 256<<10)
	if desc, isWhole := blob.Descriptor(); isWhole {
		_, err = h.ask(ctx, http.MethodPut, withDigest(*session, desc.Digest), sizedBody{body, desc.Size})
		return err
	}
	filled, err := h.ask(ctx, http.MethodPatch, session, builds.Exporting(ctx).CountedBody(body))
	if desc, isWhole := blob.Descriptor(); err == nil && isWhole {
		_, err = h.ask(ctx, http.MethodPut, withDigest(*filled, desc.Digest), nil)
		return err
	}
	go func() {
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		_, _ = h.ask(brief, http.MethodDelete, cmp.Or(filled, session), nil) // on failure, the upload expires eventually
	}()
	return errors.Join(errors.New("its upload broke off"), err)
}

func withDigest(session url.URL, blob digest.Digest) *url.URL {
	query := session.Query()
	query.Set("digest", blob.String())
	session.RawQuery = query.Encode()
	return &session
}

type sizedBody struct {
	io.Reader
	size int64
}

// ask sends a request, and returns the URL at which the upload continues. Its errors never include a URL, because the
// URL may be signed.
func (h pushHost) ask(ctx context.Context, method string, target *url.URL, body io.Reader) (*url.URL, error) {
	response, err := h.send(ctx, method, target, body) //nolint:bodyclose // send closes the body
	if err == nil && body == nil && h.logIn(ctx, target, response) {
		response, err = h.send(ctx, method, target, nil) //nolint:bodyclose // send closes the body
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", method, ranges.WithoutURL(err))
	case response.StatusCode/100 != 2:
		return nil, fmt.Errorf("%s: status %d", method, response.StatusCode)
	}
	next, err := response.Request.URL.Parse(response.Header.Get("Location"))
	if err != nil {
		return nil, fmt.Errorf("%s: the registry's next location is no URL", method)
	}
	// An insecure registry is configured with TLS, but its transport may have fallen back to plain HTTP.
	if h.isRegistry(target) && !wasRedirected(response) && ranges.IsSameServer(next, response.Request.URL) {
		next.Scheme = h.Scheme
	}
	return next, nil
}

// isRegistry reports whether a URL may get the credentials. As in containerd, an upload that moves to another scheme,
// host or port continues without them.
func (h pushHost) isRegistry(target *url.URL) bool {
	return ranges.IsSameServer(target, &url.URL{Scheme: h.Scheme, Host: h.Host})
}

func wasRedirected(response *http.Response) bool { return response.Request.Response != nil }

// logIn answers a challenge, and reports whether to send the request again. A challenge says where to send the
// password, so only the registry's own counts.
func (h pushHost) logIn(ctx context.Context, target *url.URL, response *http.Response) bool {
	if response.StatusCode != http.StatusUnauthorized || !h.isRegistry(target) || wasRedirected(response) {
		return false
	}
	return h.Authorizer.AddResponses(ctx, []*http.Response{response}) == nil
}

// send returns a response whose body is closed.
func (h pushHost) send(ctx context.Context, method string, target *url.URL, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, target.String(), body)
	if err != nil {
		return nil, err
	}
	if sized, ok := body.(sizedBody); ok {
		request.ContentLength = sized.size
	}
	request.Header.Set("User-Agent", version.UserAgent())
	request.Header.Set("Content-Type", "application/octet-stream")
	if h.isRegistry(target) {
		if err := h.Authorizer.Authorize(ctx, request); err != nil {
			return nil, err
		}
	}
	client := *h.Client
	client.CheckRedirect = ranges.CheckRedirect
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // drain the body, so that the connection can be reused
	return response, response.Body.Close()
}
