package backend

import (
	"bytes"
	"context"
	"errors"
	"io"
	"time"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// TrustedFor is how long a blob is assumed to still exist after it was found. The time is short because a full cache
// evicts blobs even during a build.
const TrustedFor = time.Minute

// Target is a cache that has been opened for writing.
type Target struct {
	Store
	// Name is the export's name in a build's progress.
	Name string
	// Names each get a manifest. Only s3 and azblob can have more than one.
	Names []Name
	// Location is where the blobs that the names list can be read. If it is nil, an export cannot add to what they hold.
	Location *locations.Location
	// IsNamedByClient is set if the client makes the manifest current, which it does only after a successful build.
	IsNamedByClient bool
	// Registry is the name of the registry, if the cache is in one.
	Registry string
	// Slots limits how many blobs are uploaded at once.
	Slots *semaphore.Weighted
	// IsGzipOnly is set if stock writes gzip whatever the attributes ask for.
	IsGzipOnly bool
	// ChecksDigests is set if the store refuses a blob that does not match its digest.
	ChecksDigests bool
	// TakesEarlyBlobs is set if blobs may be uploaded while the build's steps still run.
	TakesEarlyBlobs bool
	// EvictsBlobs is set if the current cache can lose blobs, so that an export must do without the steps that need them.
	// Elsewhere a blob goes only once a newer cache has the name, and an incomplete one must not replace that.
	EvictsBlobs bool
	// JustServed, if set, reports whether the store has just served a blob, which saves asking for it.
	JustServed func(digest.Digest) bool
}

// Store writes one cache. Each request goes through a [ranges.Retry], which limits stalls and retries passing faults.
type Store interface {
	Has(context.Context, ocispec.Descriptor) (bool, error)
	Put(context.Context, Upload) error
	// Encode makes no request. It can fail with [ErrTooLarge] or [ErrNoLayers].
	Encode(context.Context, Listing) (Documents, error)
}

// Streamer is a Store that can receive a blob while it is being compressed.
type Streamer interface {
	// Stream makes one attempt. It calls digestOf once it has read the whole body.
	Stream(ctx context.Context, body func(context.Context) io.Reader, digestOf func() digest.Digest) error
}

// These are the errors of [Store.Encode].
var (
	ErrTooLarge = errors.New("it is larger than importers accept")
	ErrNoLayers = errors.New("the cache has no layers")
)

// Upload is a blob for a Store.
type Upload struct {
	ocispec.Descriptor
	// Open may have to download the blob, so call it only once the bytes are needed, and at most once.
	Open func() (*io.SectionReader, error)
	// IsEarly allows the store to give up on a conflict, because the export will try again.
	IsEarly bool
}

// Listing is what a cache holds.
type Listing struct {
	Config cachetypes.CacheConfig
	Blobs  v1.DescriptorProvider
	// IsChunked is set if the export stores its layers as zstd:chunked.
	IsChunked bool
}

// Documents are a Listing in a store's format.
type Documents struct {
	// Manifest has a media type only in an OCI layout or a registry.
	Manifest Document
	// Config is uploaded as a blob. It is zero if the manifest holds the records itself.
	Config Document
}

// Document is a text with its descriptor.
type Document struct {
	ocispec.Descriptor
	Text []byte
}

// NewDocument describes a text.
func NewDocument(mediaType string, text []byte) Document {
	return Document{ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(text), Size: int64(len(text))}, text}
}

// SectionOf returns a text as the content of an upload.
func SectionOf(text []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(text), 0, int64(len(text)))
}

// Body returns content from its start, as the body of one attempt. Each read calls moved.
func Body(content *io.SectionReader, moved func()) io.ReadSeekCloser {
	section := io.NewSectionReader(content, 0, content.Size())
	return body{Watched(section, moved), section}
}

type body struct {
	io.Reader
	io.Seeker
}

func (body) Close() error { return nil }

// Watched returns a reader that calls moved after each read.
func Watched(source io.Reader, moved func()) io.Reader { return watchedReader{source, moved} }

type watchedReader struct {
	io.Reader
	moved func()
}

func (r watchedReader) Read(dest []byte) (int, error) {
	defer r.moved()
	return r.Reader.Read(dest)
}

// RetryForSize allows for a server that copies or hashes a whole blob before it answers.
func RetryForSize(retry ranges.Retry, size int64) ranges.Retry {
	const bytesPerSecond = 5 << 20
	retry.Patience = max(retry.Patience, time.Duration(size/bytesPerSecond)*time.Second)
	return retry
}

// Part is a range of a blob that is uploaded in parts. Numbers start at zero.
type Part struct {
	Number         int
	Offset, Length int64
}

// InParts splits a size into parts, and sends up to parallel of them at once. It returns the results in order.
func InParts[Result any](ctx context.Context, size, partSize int64, parallel int,
	send func(context.Context, Part) (Result, error),
) ([]Result, error) {
	results := make([]Result, (size+partSize-1)/partSize)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for i := range results {
		offset := int64(i) * partSize
		group.Go(func() (err error) {
			results[i], err = send(ctx, Part{i, offset, min(partSize, size-offset)})
			return err
		})
	}
	return results, group.Wait()
}
