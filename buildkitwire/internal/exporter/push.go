package exporter

// An image's new layers go to its repository while the build runs. BuildKit's own push then finds them there, and it alone
// writes the manifest.

import (
	"context"
	"slices"
	"strconv"

	"github.com/distribution/reference"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// PushEarly adds the repositories of an image to the build that ctx belongs to, and returns the sender for its layers.
func (x *Exporter) PushEarly(ctx context.Context, repositories []locations.Repository) compress.Sender {
	byRegistry := pushers{}
	for _, repository := range repositories {
		p, err := x.pusherFor(ctx, repository)
		// BuildKit's push reports any error, and mounts a blob into a registry's other repositories.
		if registry := reference.Domain(repository.Name); err == nil && byRegistry[registry] == nil {
			byRegistry[registry] = p
		}
	}
	return byRegistry
}

// pusherFor returns the build's one pusher for a repository, which several outputs may name.
func (x *Exporter) pusherFor(ctx context.Context, repository locations.Repository) (*pusher, error) {
	build := builds.Exporting(ctx)
	for _, push := range build.Pushes() {
		if push.Key() == repository.Key() {
			return push.Uploads.(*pusher), nil
		}
	}
	attrs := map[string]string{"ref": repository.Name.Name(), "registry.insecure": strconv.FormatBool(repository.Insecure)}
	target, err := x.Images.Export(ctx, session.NewGroup(build.Session()), attrs)
	if err != nil {
		return nil, err
	}
	p := &pusher{uploader: x.newUploader(target)}
	build.AddPush(builds.Push{Repository: repository, Uploads: p})
	return p, nil
}

type pushers map[string]*pusher

func (all pushers) SendEarly(ctx context.Context, blob *compress.Blob) {
	build := builds.Exporting(ctx)
	for _, p := range all {
		ended := make(chan struct{})
		if _, isPending := p.pending.LoadOrStore(blob, ended); isPending {
			continue
		}
		build.Go(func(context.Context) {
			defer close(ended)
			// Once the steps are over, BuildKit is quicker with a small blob, which it sends beside the config.
			if size, _ := blob.Await(ctx, minStreamedSize); size > minStreamedSize || !build.IsShipping.Load() {
				p.uploader.sendGrowing(ctx, blob)
			}
		})
	}
}

// pusher sends blobs to one repository.
type pusher struct {
	uploader *uploader
	pending  uploadsInProgress
}

// Await implements builds.Uploads.
func (p *pusher) Await(ctx context.Context, blob digest.Digest) bool {
	p.pending.await(ctx, blob)
	return p.uploader.stateOf(blob).found.Load() != nil
}

// uploadsInProgress has a channel for each blob, which is closed when the blob's upload has ended.
type uploadsInProgress struct {
	syncmap.Map[*compress.Blob, <-chan struct{}]
}

func (uploads *uploadsInProgress) await(ctx context.Context, wanted digest.Digest) {
	for blob, ended := range uploads.Range {
		if desc, _ := blob.Descriptor(); desc.Digest == wanted {
			select {
			case <-ended:
			case <-ctx.Done():
			}
		}
	}
}

// isOnItsWay reports whether a blob is being sent to an image in the cache's registry.
func (u *uploader) isOnItsWay(build *builds.Build, blob *compress.Blob) bool {
	return slices.ContainsFunc(build.Pushes(), func(push builds.Push) bool {
		_, isPending := push.Uploads.(*pusher).pending.Load(blob)
		return isPending && reference.Domain(push.Name) == u.target.Registry
	})
}

// withSources names a repository of the cache's registry from which the cache can mount a blob: one that the build has
// imported it from, or an image's, once the blob has arrived there.
func (u *uploader) withSources(ctx context.Context, desc ocispec.Descriptor) ocispec.Descriptor {
	for _, known := range u.locations.Get(desc.Digest).Locations {
		from, isOwn := known.Repository.Name, slices.Contains(known.Sessions, builds.Exporting(ctx).Session())
		if known.Store != nil || reference.Domain(from) != u.target.Registry || !isOwn {
			continue
		}
		key := manifests.SourceKey(from)
		desc.Annotations = map[string]string{key: desc.Annotations[key] + "," + reference.Path(from)}
	}
	for _, push := range builds.Exporting(ctx).Pushes() {
		if reference.Domain(push.Name) == u.target.Registry && push.Await(ctx, desc.Digest) {
			desc.Annotations = map[string]string{manifests.SourceKey(push.Name): reference.Path(push.Name)}
		}
	}
	return desc
}
