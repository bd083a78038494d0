package registry

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/util/estargz"
	"github.com/moby/buildkit/util/resolver"
	"github.com/moby/buildkit/util/resolver/limited"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// download is a registry cache whose manifest and config have already been fetched. It is the provider that
// BuildKit's importer reads from.
type download struct {
	ref      string
	resolver *resolver.Resolver
	store    content.Store

	manifest  ocispec.Descriptor
	documents map[digest.Digest][]byte
	snapshot  sharedcache.Snapshot
}

var (
	_ remotecache.DistributionSourceLabelSetter = (*download)(nil)
	_ compat.HintingProvider                    = (*download)(nil)
)

func (b *Backend) download(ctx context.Context, source locations.Repository, group session.Group) (d *download, err error) {
	d = &download{
		ref: source.Name.String(), resolver: b.Registries.Resolver(source, false, group), store: b.Store,
		documents: map[digest.Digest][]byte{},
	}
	_, d.manifest, err = d.resolver.Resolve(ctx, d.ref)
	if err != nil {
		return nil, err
	}
	text, err := d.fetchDocument(ctx, d.manifest)
	if err != nil {
		return nil, err
	}
	// An image with an inline cache gives no snapshot. BuildKit's importer reads it, and reports any damage.
	d.snapshot, err = backend.ReadLayout(backend.Document{Descriptor: d.manifest, Text: text},
		func(config ocispec.Descriptor) ([]byte, error) { return d.fetchDocument(ctx, config) })
	d.snapshot.Name = nameOf(source.Name)
	return d, err
}

// fetchDocument fetches and verifies a document.
func (d *download) fetchDocument(ctx context.Context, desc ocispec.Descriptor) ([]byte, error) {
	if err := desc.Digest.Validate(); err != nil {
		return nil, fmt.Errorf("cache document %q: %w", desc.Digest, err)
	}
	if desc.Size < 0 || desc.Size > compat.MaxCacheDocumentSize {
		return nil, fmt.Errorf("cache document %s has %d bytes, and the limit is %d",
			desc.Digest, desc.Size, compat.MaxCacheDocumentSize)
	}
	text, err := content.ReadBlob(ctx, d, desc)
	if err == nil && desc.Digest.Algorithm().FromBytes(text) != desc.Digest {
		err = errors.New("it does not match its digest")
	}
	if err != nil {
		return nil, fmt.Errorf("cache document %s: %w", desc.Digest, err)
	}
	d.documents[desc.Digest] = text
	return text, nil
}

func (d *download) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if text, ok := d.documents[desc.Digest]; ok {
		return documentReader{bytes.NewReader(text)}, nil
	}
	fetcher, err := d.resolver.Fetcher(ctx, d.ref)
	if err != nil {
		return nil, err
	}
	return contentutil.FromFetcher(limited.Default.WrapFetcher(fetcher, d.ref)).ReaderAt(ctx, desc)
}

type documentReader struct{ *bytes.Reader }

func (documentReader) Close() error { return nil }

// ProviderForSession binds the provider to another session, so that a later build does not download with this build's
// credentials.
func (d *download) ProviderForSession(group session.Group) content.Provider {
	bound := *d
	bound.resolver = d.resolver.WithSession(group)
	return &bound
}

// SnapshotLabels tells our snapshotter which blob a layer is.
func (d *download) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return estargz.SnapshotLabels(d.ref, chain, i)
}

// SetDistributionSourceLabel lets a later push mount a stored blob from this repository.
func (d *download) SetDistributionSourceLabel(ctx context.Context, blob digest.Digest) error {
	label, err := docker.AppendDistributionSourceLabel(d.store, d.ref)
	if err == nil {
		_, err = label(ctx, ocispec.Descriptor{Digest: blob})
	}
	return err
}

// SetDistributionSourceAnnotation does the same for a blob that is not stored.
func (d *download) SetDistributionSourceAnnotation(desc ocispec.Descriptor) ocispec.Descriptor {
	annotations := map[string]string{}
	maps.Copy(annotations, desc.Annotations)
	annotations[compat.SourceRefAnnotation] = d.ref
	desc.Annotations = annotations
	return desc
}
