// Package stores reads and writes images and BuildKit caches in registries and
// OCI layouts, outside any build. Credentials come from the Docker configuration
// and its helpers.
//
// A [Store]'s sources are unverified. Read through [ReadJSON], [Verified] or an index.
package stores

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
)

// maxDocumentSize bounds a manifest or a config.
const maxDocumentSize = 16 << 20

// Store is one tag, and the registry or directory that holds its blobs. Digests passed to a Store must be valid.
type Store interface {
	fmt.Stringer
	// Resolve returns the manifest that the tag names.
	Resolve(ctx context.Context) (ocispec.Descriptor, error)
	// Source reads a blob. OpenDocument can also read a manifest. Neither verifies the bytes.
	Source(blob ocispec.Descriptor) fetch.Source
	OpenDocument(ctx context.Context, desc ocispec.Descriptor) (io.ReadCloser, error)

	// Put stores content by its digest. It does not call open if the store already has the content.
	Put(ctx context.Context, desc ocispec.Descriptor, open func() (io.ReadCloser, error)) error
	// Tag stores a manifest, and moves the tag to it.
	Tag(ctx context.Context, desc ocispec.Descriptor, manifest []byte) error
	// Close removes, where possible, the content that was put but never tagged.
	Close() error
}

// ReadJSON fetches, verifies and decodes a manifest or a config.
func ReadJSON[Document any](ctx context.Context, store Store, desc ocispec.Descriptor) (document Document, err error) {
	text, err := readDocument(ctx, store, desc)
	if err == nil {
		err = json.Unmarshal(text, &document)
	}
	if err != nil {
		err = fmt.Errorf("%s: reading %.100q: %w", store, desc.Digest, err)
	}
	return document, err
}

func readDocument(ctx context.Context, store Store, desc ocispec.Descriptor) ([]byte, error) {
	if err := desc.Digest.Validate(); err != nil {
		return nil, err
	}
	if desc.Size > maxDocumentSize {
		return nil, fmt.Errorf("its %d bytes exceed the limit of %d", desc.Size, maxDocumentSize)
	}
	body, err := store.OpenDocument(ctx, desc)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(Verified(body, desc))
}

// Verified wraps body so that it returns an error instead of io.EOF if the content does not match desc.
func Verified(body io.Reader, desc ocispec.Descriptor) io.Reader {
	verifier := desc.Digest.Verifier()
	return io.MultiReader(io.TeeReader(io.LimitReader(body, desc.Size), verifier), verdict{verifier})
}

type verdict struct{ digest.Verifier }

func (v verdict) Read([]byte) (int, error) {
	if !v.Verified() {
		return 0, errors.New("its bytes do not match their digest")
	}
	return 0, io.EOF
}
