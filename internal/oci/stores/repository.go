package stores

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Repository is a [Store] in a registry.
type Repository struct {
	Name     reference.Named
	hosts    docker.RegistryHosts
	resolver remotes.Resolver
	blobs    func() blobs.Standalone
	// pushing has a lock for each digest. containerd tracks concurrent pushes of one blob under the same key,
	// which makes them fail.
	pushing syncmap.Map[digest.Digest, *sync.Mutex]
}

// NewRepository returns a Repository. It makes no request.
func NewRepository(hosts docker.RegistryHosts, name reference.Named) *Repository {
	blobs := sync.OnceValue(func() blobs.Standalone { return blobs.NewStandalone(hosts, ranges.Options{}, layer.NewTable(), "") })
	return &Repository{Name: name, hosts: hosts, resolver: docker.NewResolver(docker.ResolverOptions{Hosts: hosts}), blobs: blobs}
}

func (r *Repository) String() string { return r.Name.String() }

// Resolve implements [Store].
func (r *Repository) Resolve(ctx context.Context) (ocispec.Descriptor, error) {
	_, desc, err := r.resolver.Resolve(ctx, r.Name.String())
	if errdefs.IsNotFound(err) {
		return desc, fmt.Errorf("%s: the registry has no such repository or tag", r)
	} else if err != nil {
		return desc, fmt.Errorf("%s: %w", r, r.explain(err))
	}
	return desc, nil
}

// BlobSize asks the registry for a blob's size. It avoids the resolver's Resolve, which would first request the
// digest as a manifest, and some registries answer that with 500.
func (r *Repository) BlobSize(ctx context.Context, blob digest.Digest) (int64, error) {
	fetcher, err := r.resolver.Fetcher(ctx, r.Name.String())
	if err != nil {
		return 0, err
	}
	body, desc, err := fetcher.(remotes.FetcherByDigest).FetchByDigest(ctx, blob) // the download starts only on a read
	if err != nil {
		return 0, r.explain(err)
	}
	return desc.Size, body.Close()
}

func (r *Repository) explain(err error) error {
	status, domain := ranges.StatusOf(err), reference.Domain(r.Name)
	if errors.Is(err, docker.ErrInvalidAuthorization) || status == http.StatusUnauthorized || status == http.StatusForbidden {
		return fmt.Errorf("the registry refused the credentials, or there are none: run `docker login %s`", domain)
	}
	return err
}

// Source implements [Store].
func (r *Repository) Source(blob ocispec.Descriptor) fetch.Source {
	r.blobs().Add(blob, r.Name)
	return r.blobs().SourceForOneUse(blob.Digest)
}

// OpenDocument implements [Store].
func (r *Repository) OpenDocument(ctx context.Context, desc ocispec.Descriptor) (io.ReadCloser, error) {
	fetcher, err := r.resolver.Fetcher(ctx, r.Name.String())
	if err != nil {
		return nil, err
	}
	desc.URLs = nil // a descriptor must not redirect the request to other hosts
	return fetcher.Fetch(ctx, desc)
}

// Put implements [Store].
func (r *Repository) Put(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	lock, _ := r.pushing.LoadOrStore(desc.Digest, &sync.Mutex{})
	lock.Lock()
	defer lock.Unlock()
	return r.push(ctx, r.Name.Name()+"@"+desc.Digest.String(), desc, open)
}

// Tag implements [Store].
func (r *Repository) Tag(ctx context.Context, desc ocispec.Descriptor, manifest []byte) error {
	// Use a new resolver. If the manifest was also pushed as a child, r's resolver has seen the digest and
	// would skip the push.
	return NewRepository(r.hosts, r.Name).push(ctx, r.Name.String(), desc, Reopener(bytes.NewReader(manifest), desc.Size))
}

func (r *Repository) push(ctx context.Context, target string, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error {
	err := func() error {
		pusher, err := r.resolver.Pusher(ctx, target)
		if err != nil {
			return err
		}
		writer, err := pusher.Push(ctx, desc)
		if err != nil {
			return err
		}
		defer writer.Close()
		body, err := open()
		if err != nil {
			return err
		}
		defer body.Close()
		return content.Copy(ctx, writer, body, desc.Size, desc.Digest)
	}()
	if err != nil && !errdefs.IsAlreadyExists(err) {
		return fmt.Errorf("pushing %s: %w", target, ranges.HideQueries(r.explain(err)))
	}
	return nil
}

// Close leaves untagged blobs to the registry's garbage collection.
func (*Repository) Close() error { return nil }

// Reopener returns an open function for [Store.Put]. Its reader can seek back to the start, which a push needs
// after an authentication challenge.
func Reopener(blob io.ReaderAt, size int64) func() (io.ReadCloser, error) {
	return func() (io.ReadCloser, error) { return seekableNopCloser{io.NewSectionReader(blob, 0, size)}, nil }
}

type seekableNopCloser struct{ io.ReadSeeker }

func (seekableNopCloser) Close() error { return nil }
