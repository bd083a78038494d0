package origin

// This file holds every check of whether a blob is still at its source. Each check requests one byte.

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

// readFailure records the offset and time at which a read of a blob last gave up.
type readFailure struct {
	offset int64
	time   time.Time
}

func (c *Catalog) noteFailure(blob digest.Digest, offset int64) {
	c.update(blob, func(e *entry) { e.failure = &readFailure{offset, time.Now()} })
}

// probe requests the byte at offset, and returns the location that answered. It returns nil if the blob is on
// this machine.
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

// Check verifies that one of a blob's locations serves the blob.
func (c *Catalog) Check(ctx context.Context, blob digest.Digest) error {
	r := c.readOf(blob)
	_, err := r.probe(ctx, r.desc.Size-1)
	return err
}

// Reach verifies that a blob is on this machine or that one of the given locations serves it. The location that
// answers is tried first from then on. Reach gives up quickly, because its caller can do without the blob.
func (c *Catalog) Reach(ctx context.Context, blob digest.Digest, size int64, locations []Location) error {
	r := c.readOf(blob)
	r.locations, r.isConfined, r.isBrief = locations, true, true
	answered, err := r.probe(ctx, size-1)
	if answered != nil {
		c.AddLocation(blob, *answered)
	}
	return err
}

// Check verifies that the copy can be fetched. It gives up quickly.
func (b Copy) Check(ctx context.Context) error { return b.checkAt(ctx, b.Size-1) }

func (b Copy) checkAt(ctx context.Context, offset int64) error {
	r := b.read()
	r.isBrief = true
	_, err := r.probe(ctx, offset)
	return err
}

// MayWorkNextTime reports whether a build that failed to get this layer may succeed if it runs again.
// fromImages lists the blobs of the same tar in the build's images, which the build would need after a cache
// miss.
func (b Copy) MayWorkNextTime(ctx context.Context, fromImages []Copy) bool {
	isRefused := func(b Copy, offset int64) bool {
		ctx, cancel := context.WithTimeout(ctx, 3*time.Second) // a refusal arrives at once
		defer cancel()
		return ranges.IsRefusal(b.checkAt(ctx, offset))
	}
	isGone := func(b Copy) bool { return isRefused(b, b.Size-1) }
	if isGone(b) { // the next build checks the same byte, and so will miss the cache
		return !slices.ContainsFunc(fromImages, isGone)
	}
	e, _ := b.catalog.view(b.Digest)
	return e.failure == nil || !isRefused(b, e.failure.offset)
}
