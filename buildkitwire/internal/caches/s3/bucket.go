package s3

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	s3types "github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/objects"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// bucket is an s3 cache. It has its own client, because BuildKit's client is private and requests only open-ended
// ranges.
type bucket struct {
	client *s3.Client
	name   string
	// manifests holds the manifests' object keys, and blobPrefix is the prefix of the blobs' keys.
	manifests  []string
	blobPrefix string
	endpoint   string
	saved      map[string]string // the attributes needed to find the blobs after a restart
}

// openBucket interprets the attributes in the same way as BuildKit, which must already have validated them.
func openBucket(ctx context.Context, attrs map[string]string) (*bucket, error) {
	attribute := func(key, fallback string) string {
		if value, ok := attrs[key]; ok {
			return value
		}
		return fallback
	}
	connections := awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
		t.MaxIdleConnsPerHost, t.MaxConnsPerHost = fetch.DefaultConcurrency, 0 // a limit would queue a step's reads behind streams
	})
	config, err := awsconfig.LoadDefaultConfig(ctx, awsconfig.WithRegion(attribute("region", os.Getenv("AWS_REGION"))), awsconfig.WithHTTPClient(connections))
	if err != nil {
		return nil, fmt.Errorf("loading the AWS configuration: %w", err)
	}
	config.HTTPClient = withoutURLs{config.HTTPClient}
	b := &bucket{
		client: s3.NewFromConfig(config, func(options *s3.Options) { applyS3Attributes(options, attrs) }),
		name:   attribute("bucket", os.Getenv("AWS_BUCKET")), blobPrefix: attrs["prefix"] + attribute("blobs_prefix", "blobs/"), endpoint: attrs["endpoint_url"],
	}
	// Secrets are never saved, and an endpoint's URL can hold one as a password or in a query.
	if attrs["secret_access_key"] == "" && !strings.ContainsAny(b.endpoint, "?@") {
		b.saved = map[string]string{"region": config.Region, "bucket": b.name, "blobs_prefix": b.blobPrefix}
		for _, key := range []string{"endpoint_url", "use_path_style", "disable_accept_encoding"} {
			b.saved[key] = attrs[key]
		}
	}
	for name := range strings.SplitSeq(attribute("name", "buildkit"), ";") {
		b.manifests = append(b.manifests, attrs["prefix"]+attribute("manifests_prefix", "manifests/")+name)
	}
	return b, nil
}

// withoutURLs keeps URLs out of a client's errors, because a bucket may redirect to a signed URL.
type withoutURLs struct{ aws.HTTPClient }

func (c withoutURLs) Do(request *http.Request) (*http.Response, error) {
	response, err := c.HTTPClient.Do(request)
	return response, ranges.WithoutURL(err)
}

func applyS3Attributes(options *s3.Options, attrs map[string]string) {
	isOn := func(key string) bool {
		on, _ := strconv.ParseBool(attrs[key])
		return on
	}
	// Use checksums only where required. Stores other than Amazon's often do not support them, and a range has none.
	options.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
	options.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
	if id, secret := attrs["access_key_id"], attrs["secret_access_key"]; id != "" && secret != "" {
		options.Credentials = credentials.NewStaticCredentialsProvider(id, secret, attrs["session_token"])
	}
	if endpoint := attrs["endpoint_url"]; endpoint != "" {
		options.BaseEndpoint, options.UsePathStyle = &endpoint, isOn("use_path_style")
	}
	attempts, _ := strconv.Atoi(attrs["retry_max_attempts"])
	options.RetryMaxAttempts = cmp.Or(attempts, options.RetryMaxAttempts)
	options.RetryMode = cmp.Or(aws.RetryMode(attrs["retry_mode"]), options.RetryMode)
	if isOn("disable_accept_encoding") { // Google's front end alters that header, and so breaks its signature
		options.APIOptions = append(options.APIOptions, func(stack *middleware.Stack) error {
			_, _ = stack.Finalize.Remove("DisableAcceptEncodingGzip")
			return nil
		})
	}
}

func (b *bucket) store() *locations.Store {
	return &locations.Store{Name: storeName(b.endpoint, b.name, b.blobPrefix), Host: hostText(b.name), Open: locations.OpenerOf(b.source), SavedAttributes: b.saved}
}

func hostText(bucket string) string { return fmt.Sprintf("the s3 bucket %q", bucket) }

func storeName(endpoint, bucket, blobPrefix string) string {
	return fmt.Sprintf("s3 %q %q %q", endpoint, bucket, blobPrefix)
}

func (b *bucket) source(blob ocispec.Descriptor) fetch.Source {
	return object{b, b.blobPrefix + blob.Digest.String()}
}

// Reopen recreates a store from its saved attributes. It logs in with the daemon's own credentials, when a blob is first read.
func Reopen(saved map[string]string) *locations.Store {
	open := sync.OnceValues(func() (*bucket, error) { return openBucket(context.Background(), saved) })
	return &locations.Store{
		Name: storeName(saved["endpoint_url"], saved["bucket"], saved["blobs_prefix"]), Host: hostText(saved["bucket"]), SavedAttributes: saved,
		Open: locations.OpenerOf(func(blob ocispec.Descriptor) fetch.Source { return reopened{open, blob} }),
	}
}

type reopened struct {
	open func() (*bucket, error)
	blob ocispec.Descriptor
}

func (r reopened) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	b, err := r.open()
	if err != nil {
		return nil, ranges.Refusal(err)
	}
	return b.source(r.blob).ReadRange(ctx, offset, length)
}

// object is one key of a bucket.
type object struct {
	bucket *bucket
	key    string
}

// ReadRange reads a range of the object. It makes one attempt, and never retries.
func (o object) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	input := &s3.GetObjectInput{Bucket: &o.bucket.name, Key: &o.key, Range: new(fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))}
	output, err := o.bucket.client.GetObject(ctx, input, func(options *s3.Options) { options.Retryer, options.RetryMaxAttempts = aws.NopRetryer{}, 0 })
	// An error from before the request was sent, such as missing credentials, is permanent.
	if err != nil && ranges.StatusOf(err) == 0 && !errors.As(err, new(*smithyhttp.RequestSendError)) {
		return nil, ranges.Refusal(o.describe(err))
	} else if err != nil {
		return nil, o.describe(err)
	}
	if output.ContentRange == nil { // the store ignores ranges
		if _, err := io.CopyN(io.Discard, output.Body, offset); err != nil {
			return nil, errors.Join(o.describe(err), output.Body.Close())
		}
	}
	return output.Body, nil
}

// readJSON returns the zero Document if there is no such object.
func readJSON[Document any](ctx context.Context, o object) (document Document, err error) {
	output, err := o.bucket.client.GetObject(ctx, &s3.GetObjectInput{Bucket: &o.bucket.name, Key: &o.key})
	if _, isMissing := errors.AsType[*s3types.NoSuchKey](err); isMissing {
		return document, nil
	} else if err != nil {
		return document, o.describe(err)
	}
	defer output.Body.Close()
	if size := aws.ToInt64(output.ContentLength); size > objects.MaxManifestSize {
		return document, o.describe(fmt.Errorf("its %d bytes exceed the limit of %d", size, objects.MaxManifestSize))
	}
	text, err := io.ReadAll(io.LimitReader(output.Body, objects.MaxManifestSize))
	if err == nil {
		err = json.Unmarshal(text, &document)
	}
	return document, o.describe(err)
}

func (o object) write(ctx context.Context, content []byte) error {
	_, err := o.bucket.client.PutObject(ctx, &s3.PutObjectInput{Bucket: &o.bucket.name, Key: &o.key, Body: bytes.NewReader(content)})
	return o.describe(err)
}

func (o object) describe(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("s3 object %s in %s: %w", o.key, o.bucket.name, err)
}
