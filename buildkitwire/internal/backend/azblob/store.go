package azblob

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"path"
	"sync"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// Service opens azblob caches.
type Service struct{ Retry ranges.Retry }

// Open is for an [objects.Backend].
func (s Service) Open(_ context.Context, attrs map[string]string) (objects.Cache, error) {
	parsed, err := parseAttributes(attrs)
	if err != nil {
		return nil, err
	}
	client, err := parsed.logIn()
	if err != nil {
		return nil, err
	}
	s.Retry.Host = parsed.host()
	return &store{parsed, client, s.Retry, azure.NewWriter(s.Retry)}, nil
}

// Reopen recreates a store from its saved attributes. The store logs in when a blob is first read.
func Reopen(saved map[string]string) *locations.Store {
	s := restored(saved)
	return s.blobs(sync.OnceValues(s.logIn))
}

func (s settings) host() string { return fmt.Sprintf("the azblob container %q", s.container) }

func (s settings) blobKey(blob digest.Digest) string { return path.Join(s.blobsDir, blob.String()) }

func (s settings) describe(key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%q in %s: %w", key, s.host(), err)
}

func (s settings) blobs(logIn func() (*container.Client, error)) *locations.Store {
	open := func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
		client, err := logIn()
		if err != nil {
			return nil, ranges.Refusal(err)
		}
		key := s.blobKey(blob.Digest)
		body, err := azure.Blob{Client: client.NewBlockBlobClient(key)}.Open(ctx, request)
		return body, s.describe(key, err)
	}
	name := fmt.Sprintf("azblob %q %q %q", s.accountURL, s.container, s.blobsDir)
	return &locations.Store{Name: name, Host: s.host(), Open: open, SavedAttributes: s.saved()}
}

// store implements objects.Cache and backend.Store.
type store struct {
	settings
	client *container.Client
	retry  ranges.Retry
	writer azure.Writer
}

func (s *store) object(key string) azure.Blob {
	return azure.Blob{Client: s.client.NewBlockBlobClient(key)}
}

func (s *store) Blobs() *locations.Store {
	return s.blobs(func() (*container.Client, error) { return s.client, nil })
}

func (s *store) ReadManifests(ctx context.Context) ([]objects.Manifest, error) {
	return objects.ReadEach(ctx, s.manifests, func(ctx context.Context, key string) (*objects.Manifest, error) {
		return name{s, key}.read(ctx, s.retry.Briefly())
	})
}

func (s *store) Has(ctx context.Context, blob ocispec.Descriptor) (isThere bool, err error) {
	key := s.blobKey(blob.Digest)
	err = s.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		isThere, err = s.object(key).Exists(ctx)
		return err
	})
	return isThere, s.describe(key, err)
}

// Target creates the container if it is missing. Wrong credentials therefore fail the build before its steps
// run, as in stock.
func (s *store) Target(ctx context.Context) (backend.Target, error) {
	err := s.retry.Briefly().Do(ctx, func(ctx context.Context, _ func()) error {
		_, err := s.client.GetProperties(ctx, nil)
		err = azure.Explain(err, false)
		if !azure.IsMissing(err) {
			return err
		}
		_, err = s.client.Create(ctx, nil)
		err = azure.Explain(err, false)
		if ranges.StatusOf(err) == http.StatusConflict { // another build has made it
			return nil
		}
		return err
	})
	if err != nil {
		return backend.Target{}, fmt.Errorf("%s: %w", s.host(), err)
	}
	var names []backend.Name
	for _, key := range s.manifests {
		names = append(names, name{s, key})
	}
	return objects.InAzure(s, "exporting cache to Azure Blob Storage", names...), nil
}

func (s *store) Put(ctx context.Context, blob backend.Upload) error {
	content, err := blob.Open()
	if err != nil {
		return err
	}
	key := s.blobKey(blob.Digest)
	return s.describe(key, s.writer.Write(ctx, s.object(key), content))
}

func (*store) Encode(_ context.Context, listing backend.Listing) (backend.Documents, error) {
	return objects.Encode(listing)
}

// name implements backend.Name.
type name struct {
	*store
	key string
}

func (n name) String() string {
	return fmt.Sprintf("azblob %q %q %q %q", n.accountURL, n.container, n.blobsDir, n.key)
}

// read returns nil if there is no manifest.
func (n name) read(ctx context.Context, retry ranges.Retry) (*objects.Manifest, error) {
	var text []byte
	var etag string
	err := retry.Do(ctx, func(ctx context.Context, moved func()) (err error) {
		text, etag, err = n.object(n.key).ReadDocument(ctx, moved)
		return err
	})
	if azure.IsMissing(err) {
		return nil, nil
	} else if err != nil {
		return nil, n.describe(n.key, err)
	}
	manifest, err := objects.ParseManifest(text)
	manifest.Name, manifest.Version = n.String(), etag
	return &manifest, n.describe(n.key, err)
}

func (n name) Read(ctx context.Context) (sharedcache.Snapshot, error) {
	return objects.SnapshotOf(n.read(ctx, n.retry))
}

func (n name) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document, over *string) (string, error) {
	etag, err := n.writer.Put(ctx, n.object(n.key), backend.SectionOf(manifest.Text), over)
	if over != nil {
		err = objects.OrMoved(err)
	}
	return etag, n.describe(n.key, err)
}
