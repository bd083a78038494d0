package registry

// This file sends the same requests as containerd's pusher. That pusher cannot be used, because it needs a blob's digest
// before its first byte, has no stall limit, and repeats a throttled request at once.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/version"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const blobType = "application/octet-stream"

// repository implements backend.Store and backend.Streamer.
type repository struct {
	backend.Layout
	host  docker.RegistryHost
	name  reference.Named
	retry ranges.Retry
}

func (r repository) urlOf(elements ...string) *url.URL {
	root := url.URL{Scheme: r.host.Scheme, Host: r.host.Host, Path: path.Join("/", r.host.Path, reference.Path(r.name))}
	return root.JoinPath(elements...)
}

func (r repository) Has(ctx context.Context, blob ocispec.Descriptor) (isThere bool, err error) {
	err = r.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		isThere, err = r.has(ctx, blob.Digest)
		return err
	})
	return isThere, err
}

// has takes any refusal for a no. The upload then gets the registry's reason, which the answer to a HEAD cannot hold.
func (r repository) has(ctx context.Context, blob digest.Digest) (bool, error) {
	_, err := r.send(ctx, http.MethodHead, r.urlOf("blobs", blob.String()))
	if status := ranges.StatusOf(err); status != 0 && !ranges.IsTemporaryStatus(status) {
		return false, nil
	}
	return err == nil, err
}

func (r repository) Put(ctx context.Context, blob backend.Upload) error {
	mounting := r.mount(ctx, blob.Descriptor)
	if mounting.status == http.StatusCreated {
		return nil
	}
	content, err := blob.Open()
	if err != nil {
		return err
	}
	upload, wasSent := mounting, false
	return backend.RetryForSize(r.retry, blob.Size).Do(ctx, func(ctx context.Context, moved func()) (err error) {
		if wasSent { // only the answer may have been lost
			if isThere, err := r.has(ctx, blob.Digest); isThere || err != nil {
				return err
			}
		}
		if wasSent || upload.next == nil {
			upload, err = r.send(ctx, http.MethodPost, r.urlOf("blobs", "uploads/"))
			if err != nil {
				return err
			}
		}
		wasSent = true
		_, err = r.send(ctx, http.MethodPut, withDigest(*upload.next, blob.Digest), withBody(blobType, content, moved))
		return err
	})
}

// mount asks the registry to take a blob from another of its repositories. A registry that declines starts an upload
// instead. The answer is zero if no other repository is known to have the blob, or if the registry refuses.
func (r repository) mount(ctx context.Context, blob ocispec.Descriptor) (answered answer) {
	own := reference.Path(r.name)
	sources := slices.DeleteFunc(strings.Split(blob.Annotations[manifests.SourceKey(r.name)], ","), func(source string) bool {
		return source == "" || source == own
	})
	if len(sources) == 0 {
		return answer{}
	}
	// The credentials are most likely to cover the repository whose name is closest to ours.
	slices.Reverse(sources)
	source := slices.MaxFunc(sources, func(a, b string) int { return cmp.Compare(sharedFolders(a, own), sharedFolders(b, own)) })
	target := r.urlOf("blobs", "uploads/")
	target.RawQuery = "mount=" + blob.Digest.String() + "&from=" + source
	_ = r.retry.Do(docker.ContextWithAppendPullRepositoryScope(ctx, source), func(ctx context.Context, _ func()) (err error) {
		answered, err = r.send(ctx, http.MethodPost, target)
		return err
	})
	return answered
}

func sharedFolders(a, b string) (count int) {
	first, second := strings.Split(a, "/"), strings.Split(b, "/")
	for count < min(len(first), len(second)) && first[count] == second[count] {
		count++
	}
	return count
}

// Stream uploads a blob in one PATCH of unknown length, as docker push does.
func (r repository) Stream(ctx context.Context, body func(context.Context) io.Reader, digestOf func() digest.Digest) error {
	var upload, filled answer
	// With no patience there is one attempt, and the shortest stall limit.
	err := ranges.Retry{}.Do(ctx, func(ctx context.Context, moved func()) (err error) {
		upload, err = r.send(ctx, http.MethodPost, r.urlOf("blobs", "uploads/"))
		if err != nil {
			return err
		}
		filled, err = r.send(ctx, http.MethodPatch, upload.next, func(request *http.Request) {
			request.Body, request.ContentLength = io.NopCloser(backend.Watched(body(ctx), moved)), -1
		})
		return err
	})
	if err == nil {
		err = r.retry.Do(ctx, func(ctx context.Context, _ func()) error {
			_, err := r.send(ctx, http.MethodPut, withDigest(*filled.next, digestOf()))
			return err
		})
	}
	if err != nil && upload.next != nil {
		r.abandon(ctx, cmp.Or(filled.next, upload.next))
	}
	return err
}

// abandon deletes an unfinished upload. If that fails, the upload expires eventually.
func (r repository) abandon(ctx context.Context, upload *url.URL) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	// Distribution 3 refuses a URL from before the last bytes that it received, and some may still be on their way.
	for range 10 {
		if _, err := r.send(ctx, http.MethodDelete, upload); ranges.StatusOf(err) != http.StatusRequestedRangeNotSatisfiable {
			return
		}
		current, err := r.send(ctx, http.MethodGet, upload)
		if err != nil {
			return
		}
		upload = current.next
	}
}

func withDigest(upload url.URL, blob digest.Digest) *url.URL {
	query := upload.Query()
	query.Set("digest", blob.String())
	upload.RawQuery = query.Encode()
	return &upload
}

func withBody(mediaType string, content *io.SectionReader, moved func()) func(*http.Request) {
	return func(request *http.Request) {
		request.Header.Set("Content-Type", mediaType)
		request.GetBody = func() (io.ReadCloser, error) { return backend.Body(content, moved), nil }
		request.Body, request.ContentLength = backend.Body(content, moved), content.Size()
	}
}

// answer is a successful response.
type answer struct {
	status int
	digest digest.Digest
	next   *url.URL // where an upload continues
	body   []byte
}

// send makes one attempt.
func (r repository) send(ctx context.Context, method string, target *url.URL, options ...func(*http.Request)) (answer, error) {
	ctx = docker.WithScope(ctx, "repository:"+reference.Path(r.name)+":pull,push")
	request, err := http.NewRequestWithContext(ctx, method, target.String(), nil)
	if err != nil {
		return answer{}, ranges.Refusal(ranges.WithoutURL(err))
	}
	request.Header.Set("User-Agent", version.UserAgent())
	if method == http.MethodPut || method == http.MethodPatch {
		request.Header.Set("Content-Type", blobType)
	}
	for _, apply := range options {
		apply(request)
	}
	response, body, err := ranges.Send(r.host, request, compat.MaxCacheDocumentSize) //nolint:bodyclose // Send closes it
	if err != nil {
		return answer{}, fmt.Errorf("%s to %s: %w", method, r.name.Name(), err)
	}
	location, last := response.Header.Get("Location"), response.Request
	if strings.HasPrefix(location, r.host.Host+"/") { // containerd accepts a location without a scheme
		location = "//" + location
	}
	next, err := last.URL.Parse(location)
	if err != nil {
		return answer{}, ranges.Refusal(errors.New("the registry's next location is not a URL"))
	}
	// An insecure registry is configured with TLS, but its transport may have fallen back to plain HTTP.
	if last.Response == nil && ranges.IsSameServer(target, r.urlOf()) && ranges.IsSameServer(next, last.URL) {
		next.Scheme = r.host.Scheme
	}
	return answer{response.StatusCode, digest.Digest(response.Header.Get("Docker-Content-Digest")), next, body}, nil
}
