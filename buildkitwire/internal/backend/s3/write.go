package s3

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	s3types "github.com/aws/aws-sdk-go-v2/service/s3/types"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	// These two are stock's.
	minPartSize   = 8 << 20
	parallelParts = 5
	// These two are limits of S3.
	maxParts    = 10_000
	maxCopySize = 5 << 30
)

// Target implements objects.Cache.
func (b *bucket) Target(context.Context) (backend.Target, error) {
	target := backend.Target{
		Store: writer{b}, Name: "exporting cache to Amazon S3", Slots: semaphore.NewWeighted(b.parallelBlobs), TakesEarlyBlobs: true,
	}
	for _, key := range b.manifests {
		target.Names = append(target.Names, manifestObject{object{b, key}})
	}
	return target, nil
}

// writer implements backend.Store.
type writer struct{ *bucket }

// Has also renews the time of an old blob, as stock does, so that a lifecycle rule deletes only unused blobs.
func (w writer) Has(ctx context.Context, blob ocispec.Descriptor) (bool, error) {
	o := w.blob(blob.Digest)
	var head *s3.HeadObjectOutput
	err := o.call(ctx, 0, func(ctx context.Context, _ func()) (err error) {
		head, err = w.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &w.name, Key: &o.key})
		return err
	})
	if ranges.StatusOf(err) == http.StatusNotFound {
		return false, nil
	}
	if err == nil && time.Since(aws.ToTime(head.LastModified)) > w.touchAfter {
		err = o.touch(ctx, aws.ToInt64(head.ContentLength))
	}
	return err == nil, err
}

func (w writer) Put(ctx context.Context, blob backend.Upload) error {
	content, err := blob.Open()
	if err != nil {
		return err
	}
	return w.blob(blob.Digest).write(ctx, content)
}

func (writer) Encode(_ context.Context, listing backend.Listing) (backend.Documents, error) {
	return objects.Encode(listing)
}

func (o object) write(ctx context.Context, content *io.SectionReader) error {
	size := content.Size()
	if size <= 2*minPartSize {
		return o.call(ctx, size, func(ctx context.Context, moved func()) error {
			body := backend.Body(content, moved)
			_, err := o.client.PutObject(ctx, &s3.PutObjectInput{Bucket: &o.name, Key: &o.key, Body: body})
			return err
		})
	}
	partSize := max(minPartSize, size/maxParts+1)
	return o.inParts(ctx, size, partSize, func(ctx context.Context, moved func(), p part) (*string, error) {
		body := backend.Body(io.NewSectionReader(content, p.Offset, p.Length), moved)
		input := &s3.UploadPartInput{Bucket: &o.name, Key: &o.key, UploadId: p.upload, PartNumber: p.number, Body: body}
		sent, err := o.client.UploadPart(ctx, input)
		if err != nil {
			return nil, err
		}
		return sent.ETag, nil
	})
}

// touch copies the object onto itself.
func (o object) touch(ctx context.Context, size int64) error {
	source := o.name + "/" + o.key
	if size < maxCopySize {
		return o.call(ctx, size, func(ctx context.Context, _ func()) error {
			_, err := o.client.CopyObject(ctx, &s3.CopyObjectInput{
				Bucket: &o.name, Key: &o.key, CopySource: &source, MetadataDirective: s3types.MetadataDirectiveReplace,
				Metadata: map[string]string{"updated-at": time.Now().String()},
			})
			return err
		})
	}
	return o.inParts(ctx, size, maxCopySize, func(ctx context.Context, _ func(), p part) (*string, error) {
		copied, err := o.client.UploadPartCopy(ctx, &s3.UploadPartCopyInput{
			Bucket: &o.name, Key: &o.key, UploadId: p.upload, PartNumber: p.number,
			CopySource: &source, CopySourceRange: rangeOf(p.Offset, p.Length),
		})
		if err != nil {
			return nil, err
		}
		return copied.CopyPartResult.ETag, nil
	})
}

// part is one part of a multipart upload.
type part struct {
	backend.Part
	upload *string
	number *int32
}

// partSender makes one attempt at a part.
type partSender func(ctx context.Context, moved func(), p part) (etag *string, _ error)

// inParts writes the object as a multipart upload. The SDK's own uploader has no stall limit.
func (o object) inParts(ctx context.Context, size, partSize int64, send partSender) error {
	var begun *s3.CreateMultipartUploadOutput
	err := o.call(ctx, 0, func(ctx context.Context, _ func()) (err error) {
		begun, err = o.client.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{Bucket: &o.name, Key: &o.key})
		return err
	})
	if err != nil {
		return err
	}
	upload := begun.UploadId
	sendPart := func(ctx context.Context, span backend.Part) (sent s3types.CompletedPart, err error) {
		sent.PartNumber = new(int32(span.Number + 1))
		err = o.call(ctx, span.Length, func(ctx context.Context, moved func()) (err error) {
			sent.ETag, err = send(ctx, moved, part{span, upload, sent.PartNumber})
			return err
		})
		return sent, err
	}
	parts, err := backend.InParts(ctx, size, partSize, parallelParts, sendPart)
	if err == nil {
		err = o.call(ctx, size, func(ctx context.Context, _ func()) error {
			_, err := o.client.CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
				Bucket: &o.name, Key: &o.key, UploadId: upload, MultipartUpload: &s3types.CompletedMultipartUpload{Parts: parts},
			})
			return err
		})
	}
	if err != nil { // a bucket charges for the parts of an unfinished upload
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		_, _ = o.client.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: &o.name, Key: &o.key, UploadId: upload})
	}
	return err
}

// call makes a request about size bytes. The SDK's own retries, which the attributes configure, count as one attempt.
func (o object) call(ctx context.Context, size int64, request ranges.Attempt) error {
	return o.describe(backend.RetryForSize(o.retry, size).Do(ctx, func(ctx context.Context, moved func()) error {
		return markPermanent(request(ctx, moved))
	}))
}
