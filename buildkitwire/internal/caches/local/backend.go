// Package local is the cache backend type=local: a directory on the client's machine. The daemon reads it through the
// client's session, and so only while that session lasts.
package local

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/session"
	sessioncontent "github.com/moby/buildkit/session/content"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/contentsource"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Backend implements caches.Backend. It uses stock's exporter.
type Backend struct {
	caches.Stock
	Sessions *session.Manager
	Blobs    *blobs.Reader
}

// IsLazy implements caches.Backend.
func (Backend) IsLazy(map[string]string) bool { return true }

// Import implements caches.Backend.
func (b Backend) Import(ctx context.Context, group session.Group, attrs map[string]string) (caches.Cache, error) {
	stock, err := b.Stock.Import(ctx, group, attrs)
	if err != nil {
		return stock, err
	}
	id, name := group.SessionIterator().NextSession(), "local:"+attrs["src"]
	client, err := b.Sessions.Get(ctx, id, true)
	if client == nil {
		return caches.Cache{}, errors.Join(errClientGone, err)
	}
	store := &locations.Store{Name: id + " " + name, Host: "the client's local cache", Open: locations.OpenerOf(func(blob ocispec.Descriptor) fetch.Source {
		return contentsource.Source{Connection: client.Conn(), Blob: blob.Digest, Header: metadata.Pairs(sessioncontent.GRPCHeaderID, name), Explain: explainClientError}
	})}
	store.ClientHasGone = func() bool {
		still, _ := b.Sessions.Get(context.WithoutCancel(ctx), id, true)
		return still == nil
	}
	location := &locations.Location{Store: store, Sessions: []string{id}}
	return caches.Cache{Importer: remotecache.NewImporter(caches.StoreProvider{Blobs: b.Blobs, Location: location}), Manifest: stock.Manifest, Location: location}, nil
}

// keepAttribute can be set to false to skip copying the layers, for a daemon that is discarded after its build.
const keepAttribute = "keep-layers"

// KeepsLayers reports whether the daemon should copy the layers of a build's hits on type=local caches before the
// client disconnects. Later builds then get the same hits as with stock.
func KeepsLayers(imports []*controlapi.CacheOptionsEntry) (keeps bool, err error) {
	for _, cache := range imports {
		if cache.GetType() == "local" {
			wanted, err := caches.BoolAttribute(cache.GetAttrs(), keepAttribute, true)
			if err != nil {
				return false, err
			}
			keeps = keeps || wanted
		}
	}
	return keeps, nil
}

var errClientGone = errors.New("the client that held the local cache has gone: import the cache again")

// explainClientError marks every error as permanent, because a broken session never reconnects.
func explainClientError(err error) error {
	if code := status.Code(err); code == codes.Canceled || code == codes.Unavailable {
		return ranges.Refusal(errClientGone)
	} else if code == codes.NotFound { // every backend reports a missing blob with this status
		return ranges.Refusal(fmt.Errorf("reading the client's local cache: %w: %w", ranges.Status(http.StatusNotFound), err))
	}
	return ranges.Refusal(fmt.Errorf("reading the client's local cache: %w", err))
}
