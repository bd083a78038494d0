package blobs

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// remote is the source that reads a blob from its locations, and counts the cost.
type remote struct {
	reader *Reader
	desc   ocispec.Descriptor
	// preferred is tried before the table's locations, or instead of them if onlyPreferred is set.
	preferred     []locations.Location
	onlyPreferred bool
	// isBrief shortens the retries, for a caller that has an alternative to waiting.
	isBrief bool
	// isStrict is [ranges.Blob.IsStrict].
	isStrict    bool
	isUnmetered bool
}

// readFailure records the offset and time at which a read of a blob last gave up.
type readFailure struct {
	offset int64
	time   time.Time
}

func (r *Reader) remoteOf(blob digest.Digest) remote {
	e := r.entry(blob)
	failure, _ := r.failures.Get(blob)
	return remote{
		reader: r, desc: ocispec.Descriptor{MediaType: e.MediaType, Digest: blob, Size: e.Index.BlobSize},
		// Give up quickly if another read of the blob has just failed after waiting as long as it could.
		isBrief: time.Since(failure.time) < ranges.Brief(r.client.Patience),
	}
}

func (s remote) withSize(size int64) remote {
	s.desc.Size = size
	return s
}

// ReadRange returns once the first byte has arrived. A resumed range counts as one request.
func (s remote) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if length == 0 { // a Range header cannot ask for zero bytes
		return http.NoBody, nil
	}
	s.charge(layer.Cost{Requests: 1})
	body, err := s.blob().ReadRange(ctx, offset, length)
	if err != nil {
		return nil, err
	}
	buffered := bufio.NewReader(&remoteBody{s, ctx, body, offset})
	if _, err := buffered.Peek(1); err != nil {
		_ = body.Close()
		return nil, err
	}
	return readCloser{buffered, body.Close}, nil
}

func (s remote) charge(cost layer.Cost) {
	if !s.isUnmetered {
		s.reader.options.Costs.Charge(s.desc.Digest, cost)
	}
}

type remoteBody struct {
	source remote
	ctx    context.Context
	body   io.Reader
	offset int64
}

func (b *remoteBody) Read(dest []byte) (int, error) {
	n, err := b.body.Read(dest)
	b.offset += int64(n)
	b.source.charge(layer.Cost{Bytes: int64(n)})
	if b.source.hasFailedEverywhere(b.ctx, err) {
		b.source.reader.failures.Add(b.source.desc.Digest, readFailure{b.offset, time.Now()})
	}
	return n, markError(b.ctx, b.source.desc.Digest, err)
}

// hasFailedEverywhere reports whether err means that none of the blob's known locations serves it.
func (s remote) hasFailedEverywhere(ctx context.Context, err error) bool {
	return err != nil && !s.onlyPreferred && ctx.Err() == nil && !refusesRanges(err) && errors.As(err, new(*ranges.Failure))
}

func (s remote) blob() ranges.Blob {
	r := s.reader
	blob := ranges.Blob{Client: r.client, Digest: s.desc.Digest, Routes: s.routes, IsStrict: s.isStrict}
	blob.Waiting = func(ctx context.Context, wait ranges.Wait) func() {
		return r.options.Waits.begin(ctx, s.desc.Digest, wait)
	}
	if !s.isStrict {
		blob.WholeSize = s.desc.Size
	}
	if s.isBrief {
		blob.Patience = ranges.Brief(r.client.Patience)
	}
	return blob
}

// locations returns the locations to try. If withSpares is set, it adds the running builds' other caches and
// images that list the blob.
func (s remote) locations(withSpares bool) []locations.Location {
	if s.onlyPreferred {
		return s.preferred
	}
	e := s.reader.entry(s.desc.Digest)
	all := slices.Concat(s.preferred, e.Locations)
	if diffID := cmp.Or(e.DiffID, manifests.DiffID(s.desc)); withSpares && diffID != "" {
		for _, other := range s.reader.options.CopiesOf(diffID) {
			if other.Digest == s.desc.Digest && other.location != nil {
				all = append(all, *other.location)
			}
		}
	}
	return all
}

func (s remote) routes(ctx context.Context, withSpares bool) (routes []ranges.Route) {
	for _, location := range s.locations(withSpares) {
		routes = append(routes, s.routesAt(ctx, location)...)
	}
	return routes
}

func (s remote) routesAt(ctx context.Context, location locations.Location) []ranges.Route {
	if store := location.Store; store != nil {
		open := func(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
			return store.Open(ctx, s.desc, request)
		}
		return []ranges.Route{{Host: store.Host, ID: store.Name, Open: open}}
	}
	r := s.reader
	routes := r.client.RegistryRoutes(ranges.Registry{
		Hosts: r.options.HostsOf(ctx, location), Repository: location.Repository.Name,
		Blob: s.desc.Digest, MediaType: s.desc.MediaType,
	})
	routes[len(routes)-1].Served = func() { r.served.Add(servedBlob{s.desc.Digest, location.Repository.Key()}, time.Now()) }
	return routes
}

type servedBlob struct {
	blob       digest.Digest
	repository string
}

// JustServed reports whether the repository itself, and not a mirror, has served bytes of the blob within the
// last minute. If so, the caller can skip a HEAD request for the blob.
func (r *Reader) JustServed(blob digest.Digest, repository locations.Repository) bool {
	last, _ := r.served.Get(servedBlob{blob, repository.Key()})
	return time.Since(last) < time.Minute
}
