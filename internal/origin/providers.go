package origin

// This file holds the providers that BuildKit itself reads from. A blob that stock would have downloaded by now
// is read through the catalog, with its retries and failover. Any other blob is read as stock reads it.

import (
	"context"
	"io"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// ReaderAt implements content.Provider. The caller must verify the blob.
func (c *Catalog) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return fetch.NewBuffered(ranges.InBackground(ctx), sourceFunc(c.readOf(desc.Digest).withSize(desc.Size).bulk), desc.Size), nil
}

// ProviderBefore returns a provider that reads lazy blobs through the catalog, and all other blobs from stock.
func (c *Catalog) ProviderBefore(stock content.Provider) content.Provider {
	return lazyProvider{c, stock, false}
}

// ForImport returns a copy of a chain, with the chain's provider wrapped as by [Catalog.ProviderBefore].
func (c *Catalog) ForImport(remote *solver.Remote) *solver.Remote { return c.wrap(remote, false) }

// ForExport is like ForImport, for a reader that does not store what it reads. A lazy blob is stored before it
// is read, so that the next reader finds it in the store.
func (c *Catalog) ForExport(remote *solver.Remote) *solver.Remote { return c.wrap(remote, true) }

func (c *Catalog) wrap(remote *solver.Remote, stores bool) *solver.Remote {
	stock := contentutil.NewMultiProvider(remote.Provider)
	return &solver.Remote{Descriptors: slices.Clone(remote.Descriptors), Provider: lazyRemote{stock, lazyProvider{c, stock, stores}}}
}

type lazyProvider struct {
	catalog *Catalog
	stock   content.Provider
	stores  bool
}

func (p lazyProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	e, store := p.catalog.view(desc.Digest)
	switch {
	case !e.isLazy() || len(desc.URLs) > 0:
		return markedProvider{p.stock}.ReaderAt(ctx, desc)
	case !p.stores:
		return p.catalog.ReaderAt(ctx, desc)
	}
	if err := p.catalog.Download(ranges.InBackground(ctx), desc.Digest, desc.Size, io.Discard); err != nil {
		return nil, err
	}
	return store.ReaderAt(ctx, desc)
}

// lazyRemote embeds a MultiProvider, because a MultiProvider forwards the optional methods that BuildKit looks for.
type lazyRemote struct {
	*contentutil.MultiProvider
	provider lazyProvider
}

func (r lazyRemote) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return r.provider.ReaderAt(ctx, desc)
}

func (r lazyRemote) ProviderForSession(group session.Group) content.Provider {
	r.provider.stock = r.MultiProvider.ProviderForSession(group)
	return r.provider
}
