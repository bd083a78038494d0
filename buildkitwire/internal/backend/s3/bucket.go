// Package s3 is the cache backend type=s3.
package s3

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"
	stock "github.com/moby/buildkit/cache/remotecache/s3"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Service opens s3 caches.
type Service struct{ Retry ranges.Retry }

// Open is for an [objects.Backend]. It uses stock's importer only to validate the attributes.
func (s Service) Open(ctx context.Context, attrs map[string]string) (objects.Cache, error) {
	if _, _, err := stock.ResolveCacheImporterFunc()(ctx, nil, attrs); err != nil {
		return nil, err
	}
	return openBucket(ctx, attrs, s.Retry)
}

// bucket implements objects.Cache. It has its own client, because BuildKit's is private.
type bucket struct {
	client *s3.Client
	retry  ranges.Retry
	name   string
	// manifests holds the manifests' object keys, and blobPrefix is the prefix of the blobs' keys.
	manifests     []string
	blobPrefix    string
	endpoint      string
	saved         map[string]string // the attributes needed to find the blobs after a restart
	touchAfter    time.Duration
	parallelBlobs int64
}

// openBucket interprets the attributes in the same way as BuildKit, which must already have validated them.
func openBucket(ctx context.Context, attrs map[string]string, retry ranges.Retry) (*bucket, error) {
	attribute := func(key, fallback string) string {
		if value, ok := attrs[key]; ok {
			return value
		}
		return fallback
	}
	connections := awshttp.NewBuildableClient().WithTransportOptions(func(t *http.Transport) {
		t.MaxIdleConnsPerHost = fetch.DefaultConcurrency
		t.MaxConnsPerHost = 0 // a limit would queue a step's reads behind streams
	})
	region := attribute("region", os.Getenv("AWS_REGION"))
	config, err := awsconfig.LoadDefaultConfig(ctx, awsconfig.WithRegion(region), awsconfig.WithHTTPClient(connections))
	if err != nil {
		return nil, fmt.Errorf("loading the AWS configuration: %w", err)
	}
	config.HTTPClient = withoutURLs{config.HTTPClient}
	b := &bucket{
		client: s3.NewFromConfig(config, func(options *s3.Options) { applyS3Attributes(options, attrs) }),
		name:   attribute("bucket", os.Getenv("AWS_BUCKET")), endpoint: attrs["endpoint_url"], retry: retry,
		blobPrefix: attrs["prefix"] + attribute("blobs_prefix", "blobs/"),
	}
	b.retry.Host = hostText(b.name)
	b.parallelBlobs, _ = strconv.ParseInt(attribute("upload_parallelism", "4"), 10, 64)
	b.touchAfter, err = time.ParseDuration(attrs["touch_refresh"])
	if err != nil {
		b.touchAfter = 24 * time.Hour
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

// Blobs implements objects.Cache.
func (b *bucket) Blobs() *locations.Store {
	return storeOf(b.endpoint, b.name, b.blobPrefix, b.saved, func() (*bucket, error) { return b, nil })
}

// Reopen recreates a store from its saved attributes. It logs in with the daemon's own credentials, at the first read.
func Reopen(saved map[string]string) *locations.Store {
	open := sync.OnceValues(func() (*bucket, error) { return openBucket(context.Background(), saved, ranges.Retry{}) })
	return storeOf(saved["endpoint_url"], saved["bucket"], saved["blobs_prefix"], saved, open)
}

func storeOf(endpoint, name, blobPrefix string, saved map[string]string, open func() (*bucket, error)) *locations.Store {
	return &locations.Store{
		Name: fmt.Sprintf("s3 %q %q %q", endpoint, name, blobPrefix), Host: hostText(name), SavedAttributes: saved,
		Open: func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
			b, err := open()
			if err != nil {
				return nil, ranges.Refusal(err)
			}
			return b.blob(blob.Digest).open(ctx, request)
		},
	}
}

func hostText(bucket string) string { return fmt.Sprintf("the s3 bucket %q", bucket) }

func (b *bucket) blob(blob digest.Digest) object { return object{b, b.blobPrefix + blob.String()} }
