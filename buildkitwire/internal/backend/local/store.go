package local

import (
	"context"
	"errors"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/session"
	sessioncontent "github.com/moby/buildkit/session/content"
	"github.com/moby/buildkit/util/resolver/limited"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// Export implements backend.Backend.
func (b Backend) Export(ctx context.Context, group session.Group, attrs map[string]string) (backend.Target, error) {
	if attrs["dest"] == "" {
		return backend.Target{}, errors.New("local cache exporter requires dest")
	}
	layout, err := backend.ParseLayout(attrs)
	if err != nil {
		return backend.Target{}, err
	}
	id, client, err := b.clientOf(ctx, group)
	if err != nil {
		return backend.Target{}, err
	}
	b.Retry.Host = host
	store := directory{layout, sessioncontent.NewCallerStore(client, storePrefix+attrs["dest"]), b.Retry, &blobSet{}, tagOf(attrs)}
	location := b.locationOf(ctx, id, client, attrs["dest"])
	if builds.Exporting(ctx).CountExports("local") > 1 { // the client enters one manifest in all of them, so theirs must be equal
		store.tag, location = "", nil
	}
	return backend.Target{
		Store: store, Names: []backend.Name{&tag{store, importedManifest(ctx, attrs)}}, Location: location, IsNamedByClient: true,
		Name: "exporting cache to client directory", Slots: semaphore.NewWeighted(limited.Default.Size()), ChecksDigests: true,
	}, nil
}

type blobSet = syncmap.Map[digest.Digest, struct{}]

// directory implements backend.Store. The client itself enters the manifest in index.json, once the build has ended.
type directory struct {
	layout backend.Layout
	blobs  content.Store
	retry  ranges.Retry
	// known has the blobs that were there when the build began, or that it has written.
	known *blobSet
	tag   string
}

func (d directory) Encode(ctx context.Context, listing backend.Listing) (backend.Documents, error) {
	if listing.IsChunked && d.tag != "" {
		d.layout = d.layout.WithAnnotations(map[string]string{tagAnnotation: d.tag})
	}
	return d.layout.Encode(ctx, listing)
}

// call retries only after a stall, because a broken session never reconnects.
func (d directory) call(ctx context.Context, attempt ranges.Attempt) error {
	return d.retry.Do(ctx, func(ctx context.Context, moved func()) error {
		if err := attempt(ctx, moved); err != nil {
			return ranges.Refusal(err)
		}
		return nil
	})
}

func (d directory) Has(ctx context.Context, blob ocispec.Descriptor) (bool, error) {
	err := d.call(ctx, func(ctx context.Context, _ func()) error {
		_, err := d.blobs.Info(ctx, blob.Digest)
		return err
	})
	if errdefs.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

func (d directory) Put(ctx context.Context, blob backend.Upload) error {
	source, err := blob.Open()
	if err != nil {
		return err
	}
	return d.write(ctx, blob.Descriptor, source)
}

func (d directory) write(ctx context.Context, blob ocispec.Descriptor, source *io.SectionReader) error {
	d.known.Store(blob.Digest, struct{}{})
	return d.call(ctx, func(ctx context.Context, moved func()) error {
		err := content.WriteBlob(ctx, d.blobs, blob.Digest.String(), backend.Body(source, moved), blob)
		if err != nil { // the rest of the cache may need the room
			_ = d.blobs.Abort(ctx, blob.Digest.String())
		}
		return err
	})
}
