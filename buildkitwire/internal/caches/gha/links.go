package gha

// A lookup counts against the service's limit, and a range does not. So a signed URL is used until it is refused.

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/azure"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	// sharedFor is how long others wait for a lookup that is under way. After that it may be lost.
	sharedFor     = 5 * time.Second
	lookupTimeout = time.Minute
)

// link is an entry, with a signed URL of its content. That lasts ten minutes.
type link struct {
	key   string
	blob  azure.Blob
	found time.Time
}

var errEvicted = ranges.Refusal(fmt.Errorf("%w: it has been evicted or deleted", ranges.Status(http.StatusNotFound)))

// lookUp is find, once for all who ask at the same time. It remembers the answer.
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

// open makes one attempt at a range. It gets a new URL first if the one that it has is refused.
func (c *client) open(ctx context.Context, key string, request ranges.Request) (io.ReadCloser, error) {
	if known, ok := c.links.Load(key); ok {
		if body, err := c.openAt(ctx, key, known, request); !isRefused(err) {
			return body, err
		}
	}
	found, ok := c.links.Load(key) // another range may have renewed it meanwhile
	if !ok {
		var err error
		if found, err = c.lookUp(ctx, key); err != nil {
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
	return code >= http.StatusBadRequest && !ranges.IsPassingStatus(code)
}
