// Package blobs reads the blobs that a [locations.Table] lists, with the builds' own credentials. A [Reader] reads
// ranges, and a [Downloader] stores whole blobs. The snapshotter and the commands that run outside a daemon use a
// [Standalone].
//
// A read passes through a few wrappers of [fetch.Source], each in its own file:
//
//	stored.go  reads the blob from this machine, if all of it is here
//	held.go    reads the parts that are in the chunk cache, and asks only for the gaps
//	whole.go   downloads the whole blob if its source refuses ranges
//	remake.go  recreates a blob that has gone from its source
//	remote.go  asks the blob's locations
package blobs

import (
	"context"
	"io"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// maxRemembered bounds each of the tables that a Reader has by blob.
const maxRemembered = 1 << 16

// Options are the parts of a Reader that exist before the worker does.
type Options struct {
	Locations *locations.Table
	// HostsOf returns the hosts of a location's repository, with credentials.
	HostsOf func(context.Context, locations.Location) docker.RegistryHosts
	// CopiesOf returns the blobs with the given diff ID in the running builds' images and caches.
	CopiesOf func(diffID digest.Digest) []Copy
	Ranges   ranges.Options
	// Costs is charged for every request and byte.
	Costs *layer.Table
	Waits *Waits
	// ScratchDir holds whole blobs that are not in the worker's store. It is empty for $TMPDIR.
	ScratchDir string
}

// Reader reads ranges of blobs. It is safe for concurrent use.
type Reader struct {
	options Options
	client  *ranges.Client
	store   content.Store
	chunks  Chunks

	files    *files
	failures *lru.Cache[digest.Digest, readFailure]
	served   *lru.Cache[servedBlob, time.Time]
	// partial maps the blobs whose start is in the store to their ingest references.
	partial syncmap.Map[digest.Digest, string]
	wholes  flightcontrol.Group[struct{}]
	remakes remakes
}

// NewReader returns a Reader. store is the worker's, and is nil outside a daemon. chunks is nil if no layer is mounted.
func NewReader(options Options, store content.Store, chunks Chunks) *Reader {
	r := &Reader{
		options: options, client: ranges.NewClient(options.Ranges), store: store, chunks: chunks,
		files: newFiles(options.ScratchDir),
	}
	r.failures, _ = lru.New[digest.Digest, readFailure](maxRemembered) // the size is positive
	r.served, _ = lru.New[servedBlob, time.Time](maxRemembered)
	return r
}

// Source returns a source that reads a blob from this machine if possible, and otherwise from whichever
// location answers. Its ReadRange returns once the first byte has arrived.
func (r *Reader) Source(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		return r.ranged(r.remoteOf(blob)).ReadRange(ctx, offset, length)
	})
}

// BulkSource is like Source, for long ranges. It does not fetch the parts that are already on this machine.
// The caller must verify what it reads.
func (r *Reader) BulkSource(blob digest.Digest) fetch.Source {
	return sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		return r.bulk(r.remoteOf(blob)).ReadRange(ctx, offset, length)
	})
}

// plain reads a range of any length with one request.
func (r *Reader) plain(from remote) fetch.Source {
	return r.storedOr(from.desc.Digest, r.orRemade(from))
}

// ranged is for the many small reads of a lazy layer.
func (r *Reader) ranged(from remote) fetch.Source {
	strict := from
	strict.isStrict = from.desc.Size > 0
	return r.storedOr(from.desc.Digest, r.orWhole(from, r.orRemade(strict)))
}

// bulk is like plain, but reuses the chunks that are already on this machine. The caller must verify
// the blob's digest.
func (r *Reader) bulk(from remote) fetch.Source {
	return r.storedOr(from.desc.Digest, r.heldOr(from.desc, r.plain(from)))
}

func (r *Reader) entry(blob digest.Digest) locations.Entry { return r.options.Locations.Get(blob) }

// WithTailSize returns ref with its TailSize, which BuildKit does not store, if the size can be found without a
// request.
func (r *Reader) WithTailSize(ctx context.Context, blob digest.Digest, ref index.Ref) index.Ref {
	if size := r.entry(blob).Index.TailSize; size > 0 {
		ref.TailSize = size
	} else if stored, err := r.store.ReaderAt(ctx, ocispec.Descriptor{Digest: blob}); err == nil {
		defer stored.Close()
		if claimed, err := index.Describe(stored, ref.BlobSize); err == nil {
			ref.TailSize = claimed.TailSize
		}
	}
	return ref
}

// Release drops the credentials, signed URLs and data that only finished builds needed. Call it after each build.
func (r *Reader) Release(ctx context.Context) {
	for _, blob := range r.options.Locations.WithCredentials() {
		r.release(blob, r.entry(blob).IsDeferred && r.IsStored(ctx, blob))
	}
}

func (r *Reader) release(blob digest.Digest, isStored bool) {
	isNeeded := r.options.Locations.Release(blob, isStored)
	if !isNeeded {
		r.client.Forget(blob)
	}
	if !isNeeded || isStored {
		r.files.Remove(blob)
	}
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

func copyRange(ctx context.Context, dest io.Writer, source fetch.Source, offset, length int64) error {
	if length == 0 { // a Range header cannot ask for zero bytes
		return nil
	}
	body, err := source.ReadRange(ctx, offset, length)
	if err != nil {
		return err
	}
	defer body.Close()
	_, err = io.CopyBuffer(struct{ io.Writer }{dest}, body, make([]byte, min(length, 256<<10)))
	return err
}
