package blobs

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
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// probe requests the byte at offset, and returns the location that answered. It returns nil if the blob is on
// this machine.
func (s remote) probe(ctx context.Context, offset int64) (*locations.Location, error) {
	if s.reader.isOnThisMachine(ctx, s.desc.Digest) {
		return nil, nil
	}
	var answered atomic.Pointer[locations.Location]
	s.isStrict = true
	blob := s.blob()
	blob.Routes = func(ctx context.Context, withSpares bool) (routes []ranges.Route) {
		for _, location := range s.locations(withSpares) {
			for _, route := range s.routesAt(ctx, location) {
				open := route.Open
				route.Open = func(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
					body, err := open(ctx, request)
					if err == nil || refusesRanges(err) {
						answered.Store(&location)
					}
					return body, err
				}
				routes = append(routes, route)
			}
		}
		return routes
	}
	s.charge(layer.Cost{Requests: 1})
	if err := fetch.Probe(ctx, blob, max(offset, 0)+1); err != nil && !refusesRanges(err) {
		return nil, layer.SourceError(s.desc.Digest, fmt.Errorf("layer %s: %w", s.desc.Digest, err))
	}
	return answered.Load(), nil
}

// Check verifies that one of a blob's locations serves the blob.
func (r *Reader) Check(ctx context.Context, blob digest.Digest) error {
	from := r.remoteOf(blob)
	_, err := from.probe(ctx, from.desc.Size-1)
	return err
}

// Reach verifies that a blob is on this machine or that one of the given locations serves it. The location that
// answers is tried first from then on. Reach gives up quickly, because its caller can do without the blob.
func (r *Reader) Reach(ctx context.Context, blob digest.Digest, size int64, at []locations.Location) error {
	from := r.remoteOf(blob)
	from.preferred, from.onlyPreferred, from.isBrief = at, true, true
	answered, err := from.probe(ctx, size-1)
	if answered != nil {
		r.options.Locations.AddLocation(blob, *answered)
	}
	return err
}

// Reach is [Reader.Reach] for the copy's own location, which it must have.
func (b Copy) Reach(ctx context.Context) error {
	return b.reader.Reach(ctx, b.Digest, b.Size, []locations.Location{*b.location})
}

// Check verifies that the copy can be fetched. It gives up quickly.
func (b Copy) Check(ctx context.Context) error { return b.checkAt(ctx, b.Size-1) }

func (b Copy) checkAt(ctx context.Context, offset int64) error {
	from := b.remote()
	from.isBrief = true
	_, err := from.probe(ctx, offset)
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
	failure, hasFailed := b.reader.failures.Get(b.Digest)
	return !hasFailed || !isRefused(b, failure.offset)
}
