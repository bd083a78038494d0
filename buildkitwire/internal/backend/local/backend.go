// Package local is the cache backend type=local: a directory on the client's machine. The daemon reads it through the
// client's session, and so only while that session lasts.
package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache/remotecache"
	stock "github.com/moby/buildkit/cache/remotecache/local"
	"github.com/moby/buildkit/session"
	sessioncontent "github.com/moby/buildkit/session/content"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/contentsource"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	host        = "the client's local cache"
	storePrefix = "local:"
)

// Backend implements backend.Backend.
type Backend struct {
	Sessions *session.Manager
	Blobs    *blobs.Reader
	Retry    ranges.Retry
}

// clientOf waits for a session as long as stock does.
func (b Backend) clientOf(ctx context.Context, group session.Group) (id string, _ session.Caller, _ error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	id = group.SessionIterator().NextSession()
	client, err := b.Sessions.Get(ctx, id, false)
	return id, client, err
}

// Import implements backend.Backend. It uses stock's importer only to find the manifest.
func (b Backend) Import(ctx context.Context, group session.Group, attrs map[string]string, lazily bool) (backend.Cache, error) {
	if !lazily {
		return backend.Cache{}, backend.ErrLeftToStock
	}
	_, manifest, err := stock.ResolveCacheImporterFunc(b.Sessions)(ctx, group, attrs)
	if err != nil {
		return backend.Cache{}, err
	}
	id, client, err := b.clientOf(ctx, group)
	if err != nil {
		return backend.Cache{}, err
	}
	location := b.locationOf(ctx, id, client, attrs["src"])
	provider := backend.Provider{Blobs: b.Blobs, Location: location}
	return backend.Cache{Importer: remotecache.NewImporter(provider), Manifest: manifest, Location: location}, nil
}

func (b Backend) locationOf(ctx context.Context, id string, client session.Caller, dir string) *locations.Location {
	name := storePrefix + dir
	open := func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
		header := metadata.Pairs(sessioncontent.GRPCHeaderID, name)
		source := contentsource.Source{Connection: client.Conn(), Blob: blob.Digest, Header: header, Explain: explainClientError}
		return source.ReadRange(ctx, request.Offset, request.Length)
	}
	hasGone := func() bool {
		still, _ := b.Sessions.Get(context.WithoutCancel(ctx), id, true)
		return still == nil
	}
	store := &locations.Store{Name: id + " " + name, Host: host, Open: open, ClientHasGone: hasGone}
	return &locations.Location{Store: store, Sessions: []string{id}}
}

// keepAttribute can be set to false to skip copying the layers, for a daemon that is discarded after its build.
const keepAttribute = "keep-layers"

// KeepsLayers reports whether the daemon should copy the layers of a build's hits on type=local caches before the
// client disconnects. Later builds then get the same hits as with stock.
func KeepsLayers(imports []*controlapi.CacheOptionsEntry) (keeps bool, err error) {
	for _, cache := range imports {
		if cache.GetType() == "local" {
			wanted, err := backend.BoolAttribute(cache.GetAttrs(), keepAttribute, true)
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
