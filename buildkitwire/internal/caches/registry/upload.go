package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/contentutil"
	"github.com/moby/buildkit/util/errutil"
	"github.com/moby/buildkit/util/progress"
	"github.com/moby/buildkit/util/progress/logs"
	"github.com/moby/buildkit/util/push"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// upload writes a cache to a registry. Unlike BuildKit's exporter, it uploads the config in parallel with the layers,
// and skips the HEAD request for a blob that the registry has just served.
type upload struct {
	*v1.CacheChains
	blobs             *blobs.Reader
	repository        locations.Repository
	registry          content.Ingester
	ociTypes, asImage bool
	*earlyUploads
}

// Export implements caches.Backend.
func (b *Backend) Export(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
	repository, err := parseRepository(attrs)
	if err != nil {
		return nil, err
	}
	ociTypes, err := caches.BoolAttribute(attrs, "oci-mediatypes", true)
	if err != nil {
		return nil, err
	}
	asImage, err := caches.BoolAttribute(attrs, "image-manifest", ociTypes)
	if err != nil {
		return nil, err
	}
	if _, err := remotecache.NewExportableCache(ociTypes, asImage); err != nil {
		return nil, err
	}
	resolver := b.registries.Resolver(repository, true, group)
	pusher, err := push.Pusher(ctx, resolver, repository.Name.String())
	if err != nil {
		return nil, err
	}
	early := newEarlyUploads(resolver.HostsFunc, repository.Name)
	return &upload{v1.NewCacheChains(), b.blobs, repository, contentutil.FromPusher(pusher), ociTypes, asImage, early}, nil
}

func (*upload) Name() string { return "exporting cache to registry" }

// Config is never called, because the exporter that wraps this one supplies the compression.
func (*upload) Config() remotecache.Config { return remotecache.Config{} }

// Finalize uploads the cache, and updates the tag last. It returns the response that the client expects, and may be
// called more than once.
func (u *upload) Finalize(ctx context.Context) (map[string]string, error) {
	config, layers, err := u.Marshal(ctx)
	if err != nil {
		return nil, err
	}
	if len(config.Layers) == 0 {
		return nil, progress.OneOff(ctx, "no layers to export")(nil)
	}
	encodedConfig, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	configDesc := describe(cachetypes.CacheConfigMediaTypeV0, encodedConfig)

	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return u.sendDocument(groupCtx, "config", configDesc, encodedConfig) })
	var unasked []v1.DescriptorProviderPair
	for _, layer := range layers {
		if u.blobs.JustServed(layer.Descriptor.Digest, u.repository) {
			unasked = append(unasked, layer)
			continue
		}
		wasSent := u.takeOver(layer.Descriptor.Digest)
		if wasSent != nil {
			unasked = append(unasked, layer)
		}
		group.Go(func() error { return u.sendLayer(groupCtx, layer, wasSent) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}

	manifest, err := remotecache.NewExportableCache(u.ociTypes, u.asImage)
	if err != nil {
		return nil, err
	}
	for _, layer := range config.Layers {
		manifest.AddCacheBlob(layers[layer.Blob].Descriptor)
	}
	manifest.FinalizeCache(ctx)
	manifest.SetConfig(configDesc)
	encodedManifest, err := manifest.MarshalJSON()
	if err != nil {
		return nil, err
	}
	manifestDesc := describe(manifest.MediaType(), encodedManifest)
	if err := u.sendManifest(ctx, manifestDesc, encodedManifest, unasked); err != nil {
		return nil, err
	}
	response, err := json.Marshal(manifestDesc)
	return map[string]string{remotecache.ExporterResponseManifestDesc: string(response)}, err
}

// sendManifest uploads the manifest. If the registry rejects it, the layers that were assumed to be present may have
// been garbage-collected. sendManifest then checks those layers, uploads any that are missing, and tries again.
func (u *upload) sendManifest(ctx context.Context, desc ocispec.Descriptor, manifest []byte, unasked []v1.DescriptorProviderPair) error {
	err := u.sendDocument(ctx, "cache manifest", desc, manifest)
	if err == nil || len(unasked) == 0 {
		return err
	}
	group, groupCtx := errgroup.WithContext(ctx)
	for _, layer := range unasked {
		group.Go(func() error { return u.sendLayer(groupCtx, layer, nil) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return u.sendDocument(ctx, "cache manifest", desc, manifest)
}

// sendLayer uploads a layer, within BuildKit's concurrency limit for the registry. It skips the upload if wasSent
// reports that an early upload succeeded. wasSent may be nil.
func (u *upload) sendLayer(ctx context.Context, layer v1.DescriptorProviderPair, wasSent func(context.Context) bool) error {
	return withProgress(ctx, "layer", layer.Descriptor, func() error {
		if wasSent != nil && wasSent(ctx) {
			return nil
		}
		logRetry := func(line []byte) { logs.LoggerFromContext(ctx)([]byte(ranges.WithoutQueries(string(line)))) }
		return contentutil.Copy(ctx, u.registry, layer.Provider, layer.Descriptor, u.repository.Name.String(), logRetry)
	})
}

func (u *upload) sendDocument(ctx context.Context, kind string, desc ocispec.Descriptor, document []byte) error {
	return withProgress(ctx, kind, desc, func() error {
		return content.WriteBlob(ctx, u.registry, desc.Digest.String(), bytes.NewReader(document), desc)
	})
}

func withProgress(ctx context.Context, kind string, desc ocispec.Descriptor, send func() error) error {
	action := fmt.Sprintf("writing %s %s", kind, desc.Digest)
	done := progress.OneOff(ctx, action)
	if err := send(); err != nil {
		return done(fmt.Errorf("%s: %w", action, ranges.HideQueries(errutil.WithDetails(err))))
	}
	return done(nil)
}

func describe(mediaType string, document []byte) ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(document), Size: int64(len(document))}
}
