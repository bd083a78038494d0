package gha

// Lookups count against the service's rate limit, but range requests do not. So a signed URL is reused until it is
// refused.

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	// sharedFor is how long new callers join a lookup that is in progress. An older lookup may be stuck, so they then
	// start a new one.
	sharedFor     = 5 * time.Second
	lookupTimeout = time.Minute
)

// link is a cache entry together with a signed URL for its content. The URL is valid for ten minutes.
type link struct {
	key   string
	blob  azure.Blob
	found time.Time
}

var errEvicted = ranges.Refusal(fmt.Errorf("%w: it has been evicted or deleted", ranges.Status(http.StatusNotFound)))

// lookUp calls find and caches the result. Concurrent lookups of one key share a single request.
func (c *client) lookUp(ctx context.Context, key string) (*link, error) {
	flight := c.lookups.DoChan(key, func() (any, error) {
		defer time.AfterFunc(sharedFor, func() { c.lookups.Forget(key) }).Stop()
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookupTimeout)
		defer cancel()
		found, err := c.find(ctx, key)
		if err == nil && found != nil {
			c.links.Store(key, found)
		} else if err == nil {
			c.links.Delete(key)
		}
		return found, err
	})
	select {
	case result := <-flight:
		return result.Val.(*link), result.Err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// open makes one attempt to read a range. If the cached URL is refused, open looks up a new URL and uses that.
func (c *client) open(ctx context.Context, key string, request ranges.Request) (io.ReadCloser, error) {
	if known, ok := c.links.Load(key); ok {
		if body, err := c.openAt(ctx, key, known, request); !isRefused(err) {
			return body, err
		}
	}
	found, ok := c.links.Load(key) // another request may have renewed the URL meanwhile
	if !ok {
		var err error
		found, err = c.lookUp(ctx, key)
		if err != nil {
			return nil, err
		} else if found == nil {
			return nil, errEvicted
		}
	}
	return c.openAt(ctx, key, found, request)
}

func (c *client) openAt(ctx context.Context, key string, at *link, request ranges.Request) (io.ReadCloser, error) {
	body, err := at.blob.Open(ctx, request)
	if isRefused(err) {
		c.links.CompareAndDelete(key, at)
	}
	return body, err
}

func isRefused(err error) bool {
	code := ranges.StatusOf(err)
	return code >= http.StatusBadRequest && !ranges.IsTemporaryStatus(code)
}
