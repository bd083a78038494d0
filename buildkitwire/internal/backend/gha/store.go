package gha

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	actionscache "github.com/tonistiigi/go-actions-cache"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// store implements objects.Cache and backend.Store.
type store struct {
	*client
	service *Service
	// name is the value of the "scope" attribute. scopes are the branches whose entries the token may read or write.
	name   string
	scopes []actionscache.Scope

	retry  ranges.Retry
	writer azure.Writer
	opened time.Time
}

func blobKey(blob digest.Digest) string { return "buildkit-blob-1-" + blob.String() }

func describe(key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%q in %s: %w", key, host, err)
}

func (s *store) Blobs() *locations.Store {
	c := s.client
	open := func(ctx context.Context, blob ocispec.Descriptor, request ranges.Request) (io.ReadCloser, error) {
		key := blobKey(blob.Digest)
		body, err := c.open(ctx, key, request)
		return body, describe(key, err)
	}
	return &locations.Store{Name: "gha " + c.id.String(), Host: host, Open: open}
}

// Has reports whether a blob exists. It reuses a lookup only if this build made it recently, because a lookup
// also keeps the entry from being evicted next.
func (s *store) Has(ctx context.Context, blob ocispec.Descriptor) (bool, error) {
	key := blobKey(blob.Digest)
	if known, ok := s.links.Load(key); ok && known.found.After(s.opened) && time.Since(known.found) < backend.TrustedFor {
		return true, nil
	}
	isThere, err := s.has(ctx, key)
	return isThere, describe(key, err)
}

func (s *store) has(ctx context.Context, key string) (bool, error) {
	var found *link
	err := s.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		found, err = s.lookUp(ctx, key)
		return err
	})
	return err == nil && found != nil, err
}

func (s *store) Target(context.Context) (backend.Target, error) {
	var own string
	for _, scope := range s.scopes {
		if scope.Permission&actionscache.PermissionWrite != 0 {
			own = scope.Scope
		}
	}
	return objects.InAzure(s, "exporting to GitHub Actions Cache", name{s, s.manifestKey(own)}), nil
}

func (s *store) Put(ctx context.Context, blob backend.Upload) error {
	content, err := blob.Open()
	if err != nil {
		return err
	}
	key := blobKey(blob.Digest)
	err = s.write(ctx, key, content)
	if blob.IsEarly && errors.Is(err, errTaken) { // the other job may have finished by the time of the export
		return err
	}
	return describe(key, s.orUnderLongerKey(ctx, key, content, err))
}

// orUnderLongerKey handles the error of a write whose key cannot be used. A job that was cancelled during an upload
// leaves its key taken but empty. A longer key works, because both our lookups and stock's match by prefix.
func (s *store) orUnderLongerKey(ctx context.Context, key string, content *io.SectionReader, err error) error {
	if !errors.Is(err, errTaken) && !errors.Is(err, errUploadRefused) {
		return err
	}
	if isThere, err := s.has(ctx, key); isThere || err != nil {
		return err
	}
	return s.write(ctx, key+"#"+rand.Text(), content)
}

// errUploadRefused is the error when the signed upload URL has expired. The only way to get a new URL is to create a
// new entry.
var errUploadRefused = errors.New("the storage refuses the upload")

// write makes a new entry.
func (s *store) write(ctx context.Context, key string, content *io.SectionReader) error {
	var blob azure.Blob
	err := s.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		blob, err = s.reserve(ctx, key)
		return err
	})
	if err != nil {
		return err
	}
	if err := s.writer.Write(ctx, blob, content); ranges.StatusOf(err) == http.StatusForbidden {
		return fmt.Errorf("%w: %w", errUploadRefused, err)
	} else if err != nil {
		return err
	}
	attempts := 0
	err = s.retry.Do(ctx, func(ctx context.Context, _ func()) error {
		attempts++
		return s.commit(ctx, key, content.Size())
	})
	if err != nil && attempts > 1 { // an earlier attempt may have succeeded, with its response lost
		if found, _ := s.lookUp(ctx, key); found != nil && found.key == key {
			return nil
		}
	}
	return err
}
