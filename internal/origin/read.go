package origin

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
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Source returns a source that reads a blob from this machine if possible, and otherwise from whichever
// location answers. Its ReadRange returns once the first byte has arrived.
func (c *Catalog) Source(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		return c.readOf(blob).part(ctx, offset, length)
	})
}

// BulkSource is like Source, for long ranges and for reading an index again. It does not fetch the parts that
// are already on this machine. The caller must verify what it reads.
func (c *Catalog) BulkSource(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		r := c.readOf(blob)
		body, err := r.bulk(ctx, offset, length)
		e, _ := c.view(blob)
		tailSize := e.description.Index.TailSize
		if err != nil || length != r.desc.Size || tailSize > length {
			return body, err
		}
		tail := c.tails.keeping(body, r.desc, length-tailSize, tailSize)
		return readCloser{io.MultiReader(io.LimitReader(body, length-tailSize), tail), tail.Close}, nil
	})
}

type sourceFunc func(ctx context.Context, offset, length int64) (io.ReadCloser, error)

func (f sourceFunc) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return f(ctx, offset, length)
}

type readCloser struct {
	io.Reader
	close func() error
}

func (r readCloser) Close() error { return r.close() }

// read says how to get one blob.
type read struct {
	catalog *Catalog
	desc    ocispec.Descriptor
	// locations are tried before the catalog's locations, or instead of them if isConfined is set.
	locations  []Location
	isConfined bool
	// isBrief shortens the retries, for a caller that has an alternative to waiting.
	isBrief     bool
	isUnmetered bool
}

func (c *Catalog) readOf(blob digest.Digest) read {
	e, _ := c.view(blob)
	return read{
		catalog: c, desc: ocispec.Descriptor{MediaType: e.description.MediaType, Digest: blob, Size: e.description.Index.BlobSize},
		// Give up quickly if another read of the blob has just failed after waiting as long as it could.
		isBrief: e.failure != nil && time.Since(e.failure.time) < c.briefPatience(),
	}
}

func (r read) withSize(size int64) read {
	r.desc.Size = size
	return r
}

func (c *Catalog) briefPatience() time.Duration { return ranges.Brief(c.client.Patience) }

// part reads a range. If the source does not serve ranges or throttles them, part downloads the whole blob first.
func (r read) part(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if body, ok := r.local(ctx, offset, length); ok {
		return body, nil
	}
	blob := r.blob()
	blob.IsStrict = r.desc.Size > 0
	body, err := r.remote(ctx, blob, offset, length)
	if err == nil {
		return r.catalog.tails.keeping(body, r.desc, offset, length), nil
	} else if !wantsWhole(err) {
		return nil, err
	}
	// If the blob cannot be stored, a source without ranges can still be read from the start of the blob.
	if wholeErr := r.downloadWhole(ctx, err); wholeErr != nil && (!errors.Is(err, ranges.ErrNoRanges) || layer.FaultOf(wholeErr) == layer.Unavailable) {
		return nil, wholeErr
	}
	return r.plain(ctx, offset, length)
}

// plain reads a range of any length with one request.
func (r read) plain(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if body, ok := r.local(ctx, offset, length); ok {
		return body, nil
	}
	blob := r.blob()
	blob.WholeSize = r.desc.Size
	return r.remote(ctx, blob, offset, length)
}

// local reads a range from the worker's store or from the catalog's own files, if either has the blob.
func (r read) local(ctx context.Context, offset, length int64) (io.ReadCloser, bool) {
	if _, store := r.catalog.view(r.desc.Digest); store != nil {
		if stored, err := store.ReaderAt(ctx, ocispec.Descriptor{Digest: r.desc.Digest}); err == nil {
			return readCloser{io.NewSectionReader(stored, offset, length), stored.Close}, true
		}
	}
	if file, ok := r.catalog.files.Get(r.desc.Digest); ok {
		return io.NopCloser(io.NewSectionReader(file, offset, length)), true
	}
	return nil, false
}

// wantsWhole reports whether a range failed with an error that means the whole blob should be downloaded instead.
func wantsWhole(err error) bool {
	return errors.Is(err, ranges.ErrNoRanges) || errors.Is(err, ranges.ErrThrottled)
}

// downloadWhole downloads the whole blob, from which all ranges are then served. Concurrent callers share one download.
func (r read) downloadWhole(ctx context.Context, why error) error {
	c, blob := r.catalog, r.desc.Digest
	_, err := c.downloads.Do(ctx, blob.String(), func(ctx context.Context) (none struct{}, err error) {
		if body, ok := r.local(ctx, 0, 0); ok {
			return none, body.Close()
		}
		if _, store := c.view(blob); store != nil {
			err = c.storeFrom(ctx, r, io.Discard, r.plain)
		} else {
			err = c.files.fill(r.desc, func(file io.Writer) error { return copyRange(ctx, file, sourceFunc(r.plain), 0, r.desc.Size) })
		}
		if err == nil {
			c.table.DownloadedWhole(blob, why)
			logrus.Warnf("layer %s was downloaded whole: %v", blob, why)
		}
		return none, err
	})
	return err
}

// remote reads a range from the blob's locations, and counts the cost. A resumed range counts as one request.
func (r read) remote(ctx context.Context, blob ranges.Blob, offset, length int64) (io.ReadCloser, error) {
	if length == 0 { // a Range header cannot ask for zero bytes
		return http.NoBody, nil
	}
	r.charge(layer.Cost{Requests: 1})
	body, err := blob.ReadRange(ctx, offset, length)
	if err != nil {
		return nil, err
	}
	remote := &remoteBody{read: r, ctx: ctx, body: body, offset: offset, end: offset + length}
	buffered := bufio.NewReader(markedBody{remote, ctx, r.desc.Digest})
	if _, err := buffered.Peek(1); err != nil {
		_ = remote.Close()
		return nil, err
	}
	return readCloser{buffered, remote.Close}, nil
}

func (r read) charge(cost layer.Cost) {
	if !r.isUnmetered {
		r.catalog.table.Charge(r.desc.Digest, cost)
	}
}

// remoteBody reads a range from a remote location. If no location serves the blob any more, it tries to
// recreate the blob on this machine and continue from there.
type remoteBody struct {
	read
	ctx         context.Context
	body        io.ReadCloser
	offset, end int64
	isRemade    bool
}

func (b *remoteBody) Read(dest []byte) (int, error) {
	n, err := b.body.Read(dest)
	if b.offset += int64(n); b.isRemade {
		return n, err
	}
	b.charge(layer.Cost{Bytes: int64(n)})
	if b.isConfined || b.ctx.Err() != nil || wantsWhole(err) || !errors.As(err, new(*ranges.Failure)) {
		return n, err
	}
	_ = b.body.Close() // recreating the blob may need this request's slot
	if b.catalog.remake(b.ctx, b.desc.Digest) {
		if body, ok := b.local(b.ctx, b.offset, b.end-b.offset); ok {
			b.body, b.isRemade = body, true
			return b.Read(dest)
		}
	}
	b.catalog.noteFailure(b.desc.Digest, b.offset)
	return n, err
}

func (b *remoteBody) Close() error { return b.body.Close() }

func (r read) blob() ranges.Blob {
	blob := ranges.Blob{Client: r.catalog.client, Digest: r.desc.Digest, Routes: r.routes}
	blob.Waiting = func(ctx context.Context, wait ranges.Wait) func() {
		return r.catalog.waits.begin(ctx, r.desc.Digest, wait)
	}
	if r.isBrief {
		blob.Patience = r.catalog.briefPatience()
	}
	return blob
}

// allLocations returns the locations to try. If withSpares is set, it adds the running builds' other caches and
// images that list the blob.
func (r read) allLocations(withSpares bool) []Location {
	locations := slices.Clone(r.locations)
	if !r.isConfined {
		e, _ := r.catalog.view(r.desc.Digest)
		for _, known := range e.locations {
			locations = append(locations, known.Location)
		}
		if diffID := cmp.Or(e.description.DiffID, manifests.DiffID(r.desc)); withSpares && diffID != "" {
			for _, other := range r.catalog.builds.CopiesOf(diffID) {
				if other.Digest == r.desc.Digest && other.location != nil {
					locations = append(locations, *other.location)
				}
			}
		}
	}
	return locations
}

func (r read) routes(ctx context.Context, withSpares bool) (routes []ranges.Route) {
	for _, location := range r.allLocations(withSpares) {
		routes = append(routes, r.routesAt(ctx, location)...)
	}
	return routes
}

func (r read) routesAt(ctx context.Context, location Location) []ranges.Route {
	if store := location.Store; store != nil {
		return []ranges.Route{{Host: store.Host, ID: store.Name, Open: func(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
			return store.Open(ctx, r.desc, request)
		}}}
	}
	c := r.catalog
	routes := c.client.RegistryRoutes(ranges.Registry{Hosts: c.hostsOf(ctx, location), Repository: location.Repository.Name, Blob: r.desc.Digest, MediaType: r.desc.MediaType})
	routes[len(routes)-1].Served = func() { c.noteServed(r.desc.Digest, location.Repository) }
	return routes
}
