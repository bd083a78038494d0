package exporter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/moby/buildkit/cache/remotecache"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	actionscache "github.com/tonistiigi/go-actions-cache"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// stockStore writes a cache with one of BuildKit's own exporters, which uploads the blobs when it writes the manifest.
// Only version 1 of GitHub's API needs it.
type stockStore func(context.Context) (remotecache.Exporter, error)

func (open stockStore) target(ctx context.Context) (backend.Target, error) {
	writer, err := open(ctx)
	if err != nil {
		return backend.Target{}, err
	}
	names := []backend.Name{open}
	return backend.Target{Store: open, Name: writer.Name(), Names: names, Slots: semaphore.NewWeighted(1), IsGzipOnly: true}, nil
}

func (stockStore) String() string { return "" }

func (stockStore) Read(context.Context) (sharedcache.Snapshot, error) {
	return sharedcache.Snapshot{}, errors.ErrUnsupported
}

func (stockStore) Has(context.Context, ocispec.Descriptor) (bool, error) { return true, nil }

func (stockStore) Put(context.Context, backend.Upload) error { return errors.ErrUnsupported }

func (stockStore) Encode(_ context.Context, listing backend.Listing) (backend.Documents, error) {
	text, err := json.Marshal(listing.Config)
	return backend.Documents{Manifest: backend.NewDocument("", text)}, err
}

func (open stockStore) Commit(ctx context.Context, listing backend.Listing, _ backend.Document, _ *string) (string, error) {
	return "", open.write(ctx, listing)
}

func (open stockStore) write(ctx context.Context, listing backend.Listing) error {
	writer, err := open(ctx)
	if err != nil {
		return err
	}
	if err := v1.ParseConfig(listing.Config, listing.Blobs, writer); err != nil {
		return err
	}
	_, err = writer.Finalize(ctx)
	if answer, ok := errors.AsType[actionscache.HTTPError](err); ok {
		return fmt.Errorf("%w: %w", ranges.Status(answer.StatusCode), err)
	}
	return err
}
