package s3

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	s3types "github.com/aws/aws-sdk-go-v2/service/s3/types"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// object is one key of a bucket.
type object struct {
	*bucket
	key string
}

// read returns no text and no ETag if there is no such object.
func (o object) read(ctx context.Context, retry ranges.Retry) (text []byte, etag string, _ error) {
	err := retry.Do(ctx, func(ctx context.Context, moved func()) error {
		output, err := o.client.GetObject(ctx, &s3.GetObjectInput{Bucket: &o.name, Key: &o.key})
		if err != nil {
			return markPermanent(err)
		}
		defer output.Body.Close()
		etag = aws.ToString(output.ETag)
		text, err = objects.ReadDocument(backend.Watched(output.Body, moved), aws.ToInt64(output.ContentLength))
		return err
	})
	if errors.As(err, new(*s3types.NoSuchKey)) {
		return nil, "", nil
	}
	return text, etag, o.describe(err)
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
