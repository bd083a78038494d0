package origin

// Whether a blob is still there. Every check of that is here, and costs one byte.

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// readFailure is where and when a read of a blob last gave up.
type readFailure struct {
	offset int64
	time   time.Time
}

func (c *Catalog) noteFailure(blob digest.Digest, offset int64) {
	c.update(blob, func(e *entry) { e.failure = &readFailure{offset, time.Now()} })
}

// probe returns the location that has answered, which is nil if the blob is on this machine.
func (r read) probe(ctx context.Context, offset int64) (*Location, error) {
	if body, ok := r.local(ctx, 0, 0); ok {
		return nil, body.Close()
	}
	var answered atomic.Pointer[Location]
	blob := r.blob()
	blob.IsStrict = true
	blob.Routes = func(ctx context.Context, withSpares bool) (routes []ranges.Route) {
		for _, location := range r.allLocations(withSpares) {
			for _, route := range r.routesAt(ctx, location) {
				open := route.Open
				route.Open = func(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
					body, err := open(ctx, request)
					if err == nil || wantsWhole(err) {
						answered.Store(&location)
					}
					return body, err
				}
				routes = append(routes, route)
			}
		}
		return routes
	}
	r.charge(layer.Cost{Requests: 1})
	if err := fetch.Probe(ctx, blob, max(offset, 0)+1); err != nil && !wantsWhole(err) {
		return nil, layer.SourceError(r.desc.Digest, fmt.Errorf("layer %s: %w", r.desc.Digest, err))
	}
	return answered.Load(), nil
}

// Check makes sure that one of a blob's locations serves it.
func (c *Catalog) Check(ctx context.Context, blob digest.Digest) error {
	r := c.readOf(blob)
	_, err := r.probe(ctx, r.desc.Size-1)
	return err
}

// Reach makes sure that a blob is here, or that one of the given locations serves it. That one
// is asked first from then on. It does not wait long, since its caller can do without the blob.
func (c *Catalog) Reach(ctx context.Context, blob digest.Digest, size int64, locations []Location) error {
	r := c.readOf(blob)
	r.locations, r.isConfined, r.isBrief = locations, true, true
	answered, err := r.probe(ctx, size-1)
	if answered != nil {
		c.AddLocation(blob, *answered)
	}
	return err
}

// Check makes sure that the copy can be had. It does not wait long.
func (b Copy) Check(ctx context.Context) error { return b.checkAt(ctx, b.Size-1) }

func (b Copy) checkAt(ctx context.Context, offset int64) error {
	r := b.read()
	r.isBrief = true
	_, err := r.probe(ctx, offset)
	return err
}

// MayWorkNextTime judges a layer that a build has failed to get. fromImages are the blobs
// of the same tar in the build's images, which a build that misses the cache would need.
func (b Copy) MayWorkNextTime(ctx context.Context, fromImages []Copy) bool {
	isRefused := func(b Copy, offset int64) bool {
		ctx, cancel := context.WithTimeout(ctx, 3*time.Second) // a refusal comes at once
		defer cancel()
		return ranges.IsRefusal(b.checkAt(ctx, offset))
	}
	isGone := func(b Copy) bool { return isRefused(b, b.Size-1) }
	if isGone(b) { // a hit checks that byte, and is then a miss
		return !slices.ContainsFunc(fromImages, isGone)
	}
	e, _ := b.catalog.view(b.Digest)
	return e.failure == nil || !isRefused(b, e.failure.offset)
}
