package blobs

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
)

// Source reads a blob from the worker's store if it is there, and otherwise
// from the first of its repositories that answers.
func (c *Catalog) Source(blob digest.Digest) fetch.Source { return source{c, blob} }

type source struct {
	catalog *Catalog
	blob    digest.Digest
}

type readCloser struct {
	io.Reader
	close func() error
}

func (r readCloser) Close() error { return r.close() }

func (s source) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	known, store := s.catalog.view(s.blob)
	if local, err := store.ReaderAt(ctx, ocispec.Descriptor{Digest: s.blob}); err == nil {
		return readCloser{io.NewSectionReader(local, offset, length), local.Close}, nil
	}
	var firstErr error
	for _, from := range known.origins {
		body, err := s.readFrom(ctx, from, offset, length)
		if err == nil {
			return body, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, cmp.Or(firstErr, errors.New("no build has said where this blob is: import its cache again"))
}

// readFrom returns only once the first byte is there.
func (s source) readFrom(ctx context.Context, from origin, offset, length int64) (io.ReadCloser, error) {
	registries := s.catalog.registries
	release, err := registries.acquire(ctx, from.repository)
	if err != nil {
		return nil, err
	}
	hosts := registries.Resolver(from.repository, false, registries.liveSessions(ctx, from.sessions)).HostsFunc
	body, err := fetch.Registry(hosts, from.repository.Name, s.blob).ReadRange(ctx, offset, length)
	if err != nil {
		release()
		return nil, err
	}
	buffered := bufio.NewReader(body)
	result := readCloser{buffered, func() error {
		defer release()
		return body.Close()
	}}
	if _, err := buffered.Peek(1); err != nil {
		_ = result.Close()
		return nil, err
	}
	s.catalog.update(s.blob, func(e *entry) {
		for i := range e.origins {
			if e.origins[i].repository.equal(from.repository) {
				e.origins[i].lastServed = time.Now()
			}
		}
	})
	return result, nil
}
