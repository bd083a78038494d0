package caches

import (
	"context"
	"errors"
	"fmt"
	"io"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/local"
	"github.com/moby/buildkit/session"
	sessioncontent "github.com/moby/buildkit/session/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/blobs"
	"github.com/lazylayer/lazylayer/fetch"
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
	place := blobs.Place{Name: id + " " + store, Source: func(blob digest.Digest) fetch.Source { return clientSource{client, store, blob} }}
	return importer{remotecache.NewImporter(placeProvider{place}), b, b.inPlace(place)}, manifest, nil
}

var errClientGone = errors.New("the client that held the local cache has gone: import the cache again")

// clientSource reads a range of a client's blob with one streaming call.
type clientSource struct {
	client session.Caller
	store  string
	blob   digest.Digest
}

func (s clientSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	ctx = metadata.AppendToOutgoingContext(ctx, sessioncontent.GRPCHeaderID, s.store)
	stream, err := contentapi.NewContentClient(s.client.Conn()).Read(ctx, &contentapi.ReadContentRequest{Digest: s.blob.String(), Offset: offset, Size: length})
	if err != nil {
		cancel()
		return nil, explainClientError(err)
	}
	return &clientBody{stream: stream, cancel: cancel}, nil
}

type clientBody struct {
	stream contentapi.Content_ReadClient
	cancel context.CancelFunc
	unread []byte
}

func (b *clientBody) Read(dest []byte) (int, error) {
	for len(b.unread) == 0 {
		message, err := b.stream.Recv()
		if err != nil {
			return 0, explainClientError(err)
		}
		b.unread = message.GetData()
	}
	n := copy(dest, b.unread)
	b.unread = b.unread[n:]
	return n, nil
}

func explainClientError(err error) error {
	switch code := status.Code(err); {
	case errors.Is(err, io.EOF):
		return err
	case code == codes.Canceled || code == codes.Unavailable:
		return errClientGone
	default:
		return fmt.Errorf("reading the client's local cache: %w", err)
	}
}

func (b *clientBody) Close() error {
	b.cancel()
	return nil
}
