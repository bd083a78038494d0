package fetch

import (
	"context"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// DefaultConcurrency is the default number of concurrent range requests to one registry.
const DefaultConcurrency = ranges.DefaultConcurrency

// ErrNoRanges is the error of a Source from [Client.StrictRegistry] whose registry ignores ranges.
var ErrNoRanges = ranges.ErrNoRanges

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
// does not begin at the start of the blob, its first read may fail with [ErrNoRanges].
// It also fails if the registry keeps throttling ranges.
func (c *Client) StrictRegistry(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest) Source {
	return c.blob(hosts, repository, blob, true)
}

func (c *Client) blob(hosts docker.RegistryHosts, repository reference.Named, blob digest.Digest, isStrict bool) Source {
	return ranges.Blob{Client: c.ranges, Digest: blob, IsStrict: isStrict, Routes: func(context.Context, bool) []ranges.Route {
		return c.ranges.RegistryRoutes(ranges.Registry{Hosts: hosts, Repository: repository, Blob: blob})
	}}
}
