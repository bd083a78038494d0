package relay

import (
	"context"
	"sync"
	"time"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/contentsource"
)

const (
	// A read larger than maxSmallRead is forwarded, because it is worth its own round trip.
	maxSmallRead = 1 << 20
	maxOpenBlobs = 16
	maxSizes     = 1024
	// A blob is closed after idleTime without a read, because an unfinished call delays the builder's shutdown.
	idleTime = 5 * time.Second
)

// readAhead serves the content API. It forwards any call that it cannot answer, for any reason, so that clients
// see only the builder's own errors.
type readAhead struct {
	ctx     context.Context
	builder grpc.ClientConnInterface
	sizes   *lru.Cache[string, int64] // by digest

	opening sync.Mutex
	blobs   *lru.Cache[string, *openBlob]
}

type openBlob struct {
	*fetch.Buffered
	idle   *time.Timer
	cancel context.CancelFunc
}

func newReadAhead(ctx context.Context, builder grpc.ClientConnInterface) *readAhead {
	r := &readAhead{ctx: ctx, builder: builder}
	r.sizes, _ = lru.New[string, int64](maxSizes) // the sizes are positive
	r.blobs, _ = lru.NewWithEvict(maxOpenBlobs, func(_ string, blob *openBlob) {
		blob.idle.Stop()
		blob.cancel()
	})
	return r
}

// info always forwards the call to the builder. Clients call Info before they read, so the relay learns the
// blob's size here.
func (r *readAhead) info(_ any, client grpc.ServerStream) error {
	var request contentapi.InfoRequest
	if err := client.RecvMsg(&request); err != nil {
		return err
	}
	response, err := r.askInfo(client, &request)
	if err != nil {
		return err
	}
	return client.SendMsg(response)
}

func (r *readAhead) askInfo(client grpc.ServerStream, request *contentapi.InfoRequest) (*contentapi.InfoResponse, error) {
	ctx := metadata.NewOutgoingContext(client.Context(), headerOf(client))
	response, err := contentapi.NewContentClient(r.builder).Info(ctx, request)
	if err != nil {
		r.sizes.Remove(request.GetDigest())
		return nil, err
	}
	r.sizes.Add(request.GetDigest(), response.GetInfo().GetSize())
	return response, nil
}

func (r *readAhead) read(_ any, client grpc.ServerStream) error {
	var encoded frame
	if err := client.RecvMsg(&encoded); err != nil {
		return err
	}
	var request contentapi.ReadContentRequest
	if proto.Unmarshal(encoded, &request) == nil {
		if data, ok := r.answer(client, &request); ok {
			return client.SendMsg(&contentapi.ReadContentResponse{Data: data}) // the response's Offset is relative
		}
	}
	return pass(client, r.builder, &encoded)
}

func (r *readAhead) answer(client grpc.ServerStream, request *contentapi.ReadContentRequest) (data []byte, ok bool) {
	name, offset, length := request.GetDigest(), request.GetOffset(), request.GetSize()
	if length <= 0 || length > maxSmallRead || offset < 0 { // a zero length means the whole blob
		return nil, false
	}
	size, known := r.sizes.Get(name)
	if !known {
		response, _ := r.askInfo(client, &contentapi.InfoRequest{Digest: name})
		size = response.GetInfo().GetSize()
	}
	if offset >= size {
		return nil, false
	}
	data = make([]byte, min(length, size-offset))
	if _, err := r.open(client, name, size).ReadAt(data, offset); err != nil {
		r.blobs.Remove(name)
		return nil, false
	}
	return data, true
}

func (r *readAhead) open(client grpc.ServerStream, name string, size int64) *openBlob {
	r.opening.Lock()
	defer r.opening.Unlock()
	blob, isOpen := r.blobs.Get(name)
	if isOpen {
		blob.idle.Reset(idleTime)
		return blob
	}
	ctx, cancel := context.WithCancel(r.ctx) // the blob outlives the call that opens it
	source := contentsource.Source{Connection: r.builder, Blob: digest.Digest(name), Header: headerOf(client)}
	blob = &openBlob{fetch.NewBuffered(ctx, source, size), time.AfterFunc(idleTime, func() { r.blobs.Remove(name) }), cancel}
	r.blobs.Add(name, blob)
	return blob
}
