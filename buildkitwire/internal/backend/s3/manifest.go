package s3

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// indexesSuffix names the object that holds a copy of a manifest's indexes. It stays valid for their blobs when stock
// BuildKit rewrites the manifest.
const indexesSuffix = ".lazylayer-v1"

// ReadManifests implements objects.Cache. As in stock, only the first name is imported.
func (b *bucket) ReadManifests(ctx context.Context) ([]objects.Manifest, error) {
	manifest, err := manifestObject{object{b, b.manifests[0]}}.readWithIndexes(ctx, b.retry.Briefly())
	return []objects.Manifest{manifest}, err
}

// manifestObject implements backend.Name.
type manifestObject struct{ object }

func (m manifestObject) String() string {
	return fmt.Sprintf("s3 %q %q %q %q", m.endpoint, m.name, m.blobPrefix, m.key)
}

func (m manifestObject) indexes() object { return object{m.bucket, m.key + indexesSuffix} }

// readWithIndexes returns an empty manifest if there is no cache yet, and omits indexes that it cannot read.
func (m manifestObject) readWithIndexes(ctx context.Context, retry ranges.Retry) (manifest objects.Manifest, _ error) {
	indexes := objects.Indexes{}
	var beside errgroup.Group
	beside.Go(func() error {
		text, _, err := m.indexes().read(ctx, m.retry.Briefly())
		if text == nil || err != nil {
			return err
		}
		return json.Unmarshal(text, &indexes)
	})
	text, etag, err := m.read(ctx, retry)
	if text != nil && err == nil {
		manifest, err = objects.ParseManifest(text)
		err = m.describe(err)
	}
	if besideErr := beside.Wait(); besideErr == nil && indexes != nil {
		maps.Copy(indexes, manifest.Indexes)
		manifest.Indexes = indexes
	} else if err == nil && manifest.Indexes == nil {
		bklog.G(ctx).Warnf("the s3 cache's indexes cannot be read, so its layers are streamed: %v", besideErr)
	}
	manifest.Name, manifest.Version = m.String(), etag
	return manifest, err
}

func (m manifestObject) Read(ctx context.Context) (sharedcache.Snapshot, error) {
	manifest, err := m.readWithIndexes(ctx, m.retry)
	return objects.SnapshotOf(&manifest, err)
}

func (m manifestObject) Commit(ctx context.Context, listing backend.Listing, manifest backend.Document, over *string) (string, error) {
	etag, err := m.put(ctx, manifest.Text, over)
	if err != nil || !listing.IsChunked {
		return etag, err
	}
	// Go on even if the build is cancelled, because the manifest has already been written.
	writing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	text, _ := json.Marshal(objects.IndexesOf(listing)) // encoding this type cannot fail
	if err := m.indexes().write(writing, backend.SectionOf(text)); err != nil {
		bklog.G(ctx).Warnf("the s3 cache's layers will be streamed if stock exports it again: %v", err)
	}
	return etag, nil
}

// put writes unconditionally to a store that says it has no conditional writes.
func (m manifestObject) put(ctx context.Context, text []byte, over *string) (etag string, _ error) {
	err := m.call(ctx, int64(len(text)), func(ctx context.Context, moved func()) error {
		for {
			input := &s3.PutObjectInput{Bucket: &m.name, Key: &m.key, Body: backend.Body(backend.SectionOf(text), moved)}
			if over != nil && *over == "" {
				input.IfNoneMatch = new("*")
			} else {
				input.IfMatch = over
			}
			written, err := m.client.PutObject(ctx, input)
			if err == nil {
				etag = aws.ToString(written.ETag)
			}
			if status := ranges.StatusOf(err); over == nil || status != http.StatusNotImplemented && status != http.StatusBadRequest {
				return err
			}
			over = nil
		}
	})
	if over != nil {
		err = objects.OrMoved(err)
	}
	return etag, err
}
