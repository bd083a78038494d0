package s3

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	s3types "github.com/aws/aws-sdk-go-v2/service/s3/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"github.com/moby/buildkit/util/bklog"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// indexesSuffix names the object that holds a manifest's indexes. Because they have their own object, they stay valid for
// their blobs when stock BuildKit rewrites the manifest.
const indexesSuffix = ".lazylayer-v1"

// ReadManifests implements objects.Cache. As in stock, only the first name is imported.
func (b *bucket) ReadManifests(ctx context.Context) ([]objects.Manifest, error) {
	manifest, err := object{b, b.manifests[0]}.readManifest(ctx)
	return []objects.Manifest{manifest}, err
}

// object is one key of a bucket.
type object struct {
	*bucket
	key string
}

// readManifest reads a manifest and its indexes. It returns an empty manifest if there is no cache yet, and omits
// indexes that it cannot read.
func (o object) readManifest(ctx context.Context) (manifest objects.Manifest, err error) {
	var beside errgroup.Group
	beside.Go(func() error { return object{o.bucket, o.key + indexesSuffix}.readJSON(ctx, &manifest.Indexes) })
	err = o.readJSON(ctx, &manifest.CacheConfig)
	if besideErr := beside.Wait(); besideErr != nil && err == nil {
		bklog.G(ctx).Warnf("the s3 cache's indexes cannot be read, so its layers are streamed: %v", besideErr)
		manifest.Indexes = nil
	}
	return manifest, err
}

// readJSON leaves document unchanged if there is no such object.
func (o object) readJSON(ctx context.Context, document any) error {
	var text []byte
	err := o.retry.Briefly().Do(ctx, func(ctx context.Context, moved func()) error {
		output, err := o.client.GetObject(ctx, &s3.GetObjectInput{Bucket: &o.name, Key: &o.key})
		if err != nil {
			return markPermanent(err)
		}
		defer output.Body.Close()
		text, err = objects.ReadDocument(backend.Watched(output.Body, moved), aws.ToInt64(output.ContentLength))
		return err
	})
	if errors.As(err, new(*s3types.NoSuchKey)) {
		return nil
	} else if err == nil {
		err = json.Unmarshal(text, document)
	}
	return o.describe(err)
}

// open makes one attempt to read a range.
func (o object) open(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
	input := &s3.GetObjectInput{Bucket: &o.name, Key: &o.key, Range: rangeOf(request.Offset, request.Length)}
	once := func(options *s3.Options) { options.Retryer, options.RetryMaxAttempts = aws.NopRetryer{}, 0 }
	output, err := o.client.GetObject(ctx, input, once)
	if err != nil {
		return nil, o.describe(markPermanent(err))
	}
	if output.ContentRange == nil { // the store ignores ranges
		if _, err := io.CopyN(io.Discard, output.Body, request.Offset); err != nil {
			return nil, errors.Join(o.describe(err), output.Body.Close())
		}
	}
	return output.Body, nil
}

func rangeOf(offset, length int64) *string {
	return new(fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
}

// markPermanent marks an error from before the request was sent, such as missing credentials.
func markPermanent(err error) error {
	if err != nil && ranges.StatusOf(err) == 0 && !errors.As(err, new(*smithyhttp.RequestSendError)) {
		return ranges.Refusal(err)
	}
	return err
}

func (o object) describe(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("s3 object %s in %s: %w", o.key, o.name, err)
}
