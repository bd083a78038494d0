package fetch

import (
	"context"
	"io"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// DefaultConcurrency is the default number of concurrent range requests to one registry.
const DefaultConcurrency = ranges.DefaultConcurrency

// A Source from [Client.StrictRegistry] returns these errors when it is better to download the whole blob.
var (
	ErrNoRanges  = ranges.ErrNoRanges
	ErrThrottled = ranges.ErrThrottled
)

// Client keeps the load on registries low. It limits the concurrent requests to each registry, and remembers
// where a blob redirects to and which mirrors have failed. It is safe for concurrent use.
type Client struct{ ranges *ranges.Client }

// NewClient returns a Client that allows concurrency open ranges per registry. Further requests wait until a
// range is closed. If a [Reader]'s read-ahead holds all the slots, a chunk that a read is waiting for gets one
// extra slot.
func NewClient(concurrency int) *Client {
	return &Client{ranges.NewClient(ranges.Options{Concurrency: max(concurrency, 1)})}
}

// Registry returns a Source for a blob in a repository. hosts supplies the mirrors, TLS settings and
// credentials. A request that breaks off, stalls or is throttled is resumed, until two minutes have passed
// without receiving a byte.
func (c *Client) Registry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return c.blob(hosts, repository, blob, false)
}

// StrictRegistry is like [Client.Registry], for a caller that can download the whole blob instead. If a range
// does not begin at the start of the blob, its first read may fail with [ErrNoRanges] or [ErrThrottled].
func (c *Client) StrictRegistry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return c.blob(hosts, repository, blob, true)
}

func (c *Client) blob(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest, isStrict bool) Source {
	return ranges.Blob{Client: c.ranges, Digest: blob, IsStrict: isStrict, Routes: func(context.Context, bool) []ranges.Route {
		return c.ranges.RegistryRoutes(ranges.Registry{Hosts: hosts, Repository: repository, Blob: blob})
	}}
}

// Resuming wraps source so that a range that breaks off or stalls is resumed, as with [Client.Registry]. An
// error returned by source's ReadRange itself is not retried.
func Resuming(source Source) Source {
	routes := []ranges.Route{{Open: func(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
		body, err := source.ReadRange(ctx, request.Offset, request.Length)
		if err != nil {
			return nil, ranges.Refusal(err)
		}
		return body, nil
	}}}
	return ranges.Blob{Client: ranges.NewClient(ranges.Options{}), Routes: func(context.Context, bool) []ranges.Route { return routes }}
}
