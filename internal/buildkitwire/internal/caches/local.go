package caches

import (
	"context"
	"errors"
	"fmt"

	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/local"
	"github.com/moby/buildkit/session"
	sessioncontent "github.com/moby/buildkit/session/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/contentsource"
)

// ResolveLocalImporter is a remotecache.ResolveCacheImporterFunc.
func (b *Backend) ResolveLocalImporter(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Importer, ocispec.Descriptor, error) {
	stock, manifest, err := local.ResolveCacheImporterFunc(b.Sessions)(ctx, group, attrs)
	if err != nil || b.isOff(ctx) {
		return stock, manifest, err
	}
	id, store := group.SessionIterator().NextSession(), "local:"+attrs["src"]
	client, err := b.Sessions.Get(ctx, id, true)
	if client == nil {
		return nil, manifest, errors.Join(errClientGone, err)
	}
	place := blobs.Place{Name: id + " " + store, Source: func(blob digest.Digest) fetch.Source {
		return contentsource.Source{Connection: client.Conn(), Blob: blob, Header: metadata.Pairs(sessioncontent.GRPCHeaderID, store), Explain: explainClientError}
	}}
	return b.lazily(remotecache.NewImporter(placeProvider{place}), b.inPlace(place)), manifest, nil
}

var errClientGone = errors.New("the client that held the local cache has gone: import the cache again")

func explainClientError(err error) error {
	if code := status.Code(err); code == codes.Canceled || code == codes.Unavailable {
		return errClientGone
	}
	return fmt.Errorf("reading the client's local cache: %w", err)
}
