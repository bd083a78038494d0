package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/moby/buildkit/cache/remotecache"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/util/estargz"
	"github.com/moby/buildkit/util/resolver"
	"github.com/moby/buildkit/util/resolver/limited"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// download is a registry cache whose manifest and config have already been fetched. It is the provider that
// BuildKit's importer reads from.
type download struct {
	ref      string
	resolver *resolver.Resolver
	store    content.Store

	manifest     ocispec.Descriptor
	documents    map[digest.Digest][]byte
	longestChain []ocispec.Descriptor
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
	var manifest manifests.Manifest
	if err := d.fetchDocument(ctx, d.manifest, &manifest); err != nil {
		return nil, err
	}
	if configDesc, isCache := manifest.CacheConfig(); isCache { // otherwise it is an image with an inline cache
		var config cachetypes.CacheConfig
		if err := d.fetchDocument(ctx, configDesc, &config); err != nil {
			return nil, err
		}
		d.longestChain, _ = manifest.LongestChain(&config) // only a prediction; the importer validates the config
	}
	return d, nil
}

// fetchDocument fetches, verifies and decodes a document.
func (d *download) fetchDocument(ctx context.Context, desc ocispec.Descriptor, decoded any) error {
	if err := desc.Digest.Validate(); err != nil {
		return fmt.Errorf("cache document %q: %w", desc.Digest, err)
	}
	if desc.Size < 0 || desc.Size > compat.MaxCacheDocumentSize {
		return fmt.Errorf("cache document %s has %d bytes, and the limit is %d",
			desc.Digest, desc.Size, compat.MaxCacheDocumentSize)
	}
	text, err := content.ReadBlob(ctx, d, desc)
	if err == nil && desc.Digest.Algorithm().FromBytes(text) != desc.Digest {
		err = errors.New("it does not match its digest")
	}
	if err == nil {
		err = json.Unmarshal(text, decoded)
	}
	if err != nil {
		return fmt.Errorf("cache document %s: %w", desc.Digest, err)
	}
	d.documents[desc.Digest] = text
	return nil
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
