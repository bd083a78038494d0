package blobs

// This file holds the providers that BuildKit itself reads from. A blob that stock would have downloaded by now
// is read through the Reader, with its retries and failover. Any other blob is read as stock reads it.

import (
	"context"
	"io"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/contentutil"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Handler returns a handler that lets BuildKit open a lazy record and get the record's blob from the Reader.
func (r *Reader) Handler(described locations.Description) *cache.DescHandler {
	var reference string // if set, BuildKit's hints include the sessions of all builds that share a step
	if repository, ok := r.entry(described.Blob).LatestRepository(); ok {
		reference = repository.Name.String()
	}
	return &cache.DescHandler{
		Provider:       func(session.Group) content.Provider { return provider{r} },
		Annotations:    described.StargzAnnotations,
		SnapshotLabels: compat.HintLabels(reference, described.Blob, described.Index.TOCDigest),
	}
}

// provider reads every blob through the Reader. The caller must verify the blob.
type provider struct{ reader *Reader }

func (p provider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	source := p.reader.bulk(p.reader.remoteOf(desc.Digest).withSize(desc.Size))
	return fetch.NewBuffered(ranges.InBackground(ctx), source, desc.Size), nil
}

// ProviderBefore returns a provider that reads lazy blobs through the Reader, and all other blobs from stock.
func (r *Reader) ProviderBefore(stock content.Provider) content.Provider {
	return lazyProvider{r, stock, false}
}

// ForImport returns a copy of a chain, with the chain's provider wrapped as by [Reader.ProviderBefore].
func (r *Reader) ForImport(chain *solver.Remote) *solver.Remote { return r.wrap(chain, false) }

// ForExport is like [Reader.ForImport], for a caller that does not store what it reads. A lazy blob is stored before it
// is read, so that the next read finds it in the store.
func (d Downloader) ForExport(chain *solver.Remote) *solver.Remote { return d.reader.wrap(chain, true) }

func (r *Reader) wrap(chain *solver.Remote, stores bool) *solver.Remote {
	stock := contentutil.NewMultiProvider(chain.Provider)
	wrapped := lazyRemote{stock, lazyProvider{r, stock, stores}}
	return &solver.Remote{Descriptors: slices.Clone(chain.Descriptors), Provider: wrapped}
}

type lazyProvider struct {
	reader *Reader
	stock  content.Provider
	stores bool
}

func (p lazyProvider) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	switch {
	case !p.reader.entry(desc.Digest).IsLazy() || len(desc.URLs) > 0:
		return markedProvider{p.stock}.ReaderAt(ctx, desc)
	case !p.stores:
		return provider{p.reader}.ReaderAt(ctx, desc)
	}
	if err := NewDownloader(p.reader).Download(ranges.InBackground(ctx), desc.Digest, desc.Size, io.Discard); err != nil {
		return nil, err
	}
	return p.reader.store.ReaderAt(ctx, desc)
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
