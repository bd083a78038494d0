package fetch

import (
	"context"
	"io"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// DefaultConcurrency is how many ranges one registry is asked for at a time.
const DefaultConcurrency = ranges.DefaultConcurrency

// These errors of a [Client.StrictRegistry] say that the blob is better downloaded whole.
var (
	ErrNoRanges  = ranges.ErrNoRanges
	ErrThrottled = ranges.ErrThrottled
)

// Client spares registries: it limits the requests under way at each, and remembers
// where a blob redirects to and which mirrors have failed. It is safe for concurrent use.
type Client struct{ ranges *ranges.Client }

// NewClient allows concurrency open ranges per registry. Further ones wait for a Close.
// If a [Reader]'s read-ahead has taken them all, a chunk that is waited for gets one more.
func NewClient(concurrency int) *Client {
	return &Client{ranges.NewClient(ranges.Options{Concurrency: max(concurrency, 1)})}
}

// Registry returns a Source for a blob in a repository. Mirrors, TLS and
// credentials are those of hosts. A request that breaks off, stalls or is
// throttled is resumed, until two minutes have passed without a byte.
func (c *Client) Registry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return c.blob(hosts, repository, blob, false)
}

// StrictRegistry is [Client.Registry] for a caller that can download the blob instead. The first
// read of a range that is not at the blob's start may fail with [ErrNoRanges] or [ErrThrottled].
func (c *Client) StrictRegistry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return c.blob(hosts, repository, blob, true)
}

func (c *Client) blob(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest, isStrict bool) Source {
	return ranges.Blob{Client: c.ranges, Digest: blob, IsStrict: isStrict, Routes: func(context.Context, bool) []ranges.Route {
		return c.ranges.RegistryRoutes(ranges.Registry{Hosts: hosts, Repository: repository, Blob: blob})
	}}
}

// Resuming returns a Source that goes on where a range of source breaks off or
// stalls, as [Client.Registry] does. An error of source's ReadRange itself is final.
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
