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
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/ranges"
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
	_, client, err := b.clientOf(ctx, group)
	if err != nil {
		return backend.Target{}, err
	}
	b.Retry.Host = host
	return backend.Target{
		Store: directory{layout, sessioncontent.NewCallerStore(client, storePrefix+attrs["dest"]), b.Retry},
		Name:  "exporting cache to client directory", Slots: semaphore.NewWeighted(limited.Default.Size()), ChecksDigests: true,
	}, nil
}

// directory implements backend.Store. The client itself enters the manifest in index.json, once the build has ended.
type directory struct {
	backend.Layout
	blobs content.Store
	retry ranges.Retry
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

func (d directory) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document) error {
	return d.write(ctx, manifest.Descriptor, backend.SectionOf(manifest.Text))
}

func (d directory) write(ctx context.Context, blob ocispec.Descriptor, source *io.SectionReader) error {
	return d.call(ctx, func(ctx context.Context, moved func()) error {
		err := content.WriteBlob(ctx, d.blobs, blob.Digest.String(), backend.Body(source, moved), blob)
		if err != nil { // the rest of the cache may need the room
			_ = d.blobs.Abort(ctx, blob.Digest.String())
		}
		return err
	})
}
