package blobs

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
)

// Source reads a blob from the worker's store if it is there, and otherwise
// from the first of its origins that answers.
func (c *Catalog) Source(blob digest.Digest) fetch.Source { return source{catalog: c, blob: blob} }

// ReaderAt makes the catalog a content.Provider.
func (c *Catalog) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	return fetch.NewBuffered(ctx, c.Source(desc.Digest), desc.Size), nil
}

type source struct {
	catalog *Catalog
	blob    digest.Digest
	// skips is set where a registry without ranges has to be read from the blob's start.
	skips bool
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
		if errors.Is(err, fetch.ErrNoRanges) {
			s.keepWhole(ctx, known.description.Index.BlobSize, err)
			s.skips = true
			return s.ReadRange(ctx, offset, length)
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, cmp.Or(firstErr, errors.New("no build has said where this blob is: import its cache again"))
}

// keepWhole spares every later range from downloading all that comes before it.
func (s source) keepWhole(ctx context.Context, size int64, why error) {
	if size > 0 && s.catalog.Keep(ctx, s.blob, size, io.Discard) == nil {
		logrus.Warnf("layer %s was downloaded whole: %v", s.blob, why)
	}
}

func (s source) readFrom(ctx context.Context, from origin, offset, length int64) (io.ReadCloser, error) {
	remote, release, err := s.reach(ctx, from)
	if err != nil {
		return nil, err
	}
	body, err := ReadBegun(ctx, s.catalog.ledger.Meter(s.blob, remote), offset, length, release)
	if err != nil {
		release()
		return nil, err
	}
	s.catalog.update(s.blob, func(e *entry) {
		for i := range e.origins {
			if from.place.Source == nil && e.origins[i].isRepository(from.repository) {
				e.origins[i].lastServed = time.Now()
			}
		}
	})
	return body, nil
}

// ReadBegun returns a range only once its first byte is there, so that another source can
// be tried if it fails. Closing the range calls closed.
func ReadBegun(ctx context.Context, source fetch.Source, offset, length int64, closed func()) (io.ReadCloser, error) {
	body, err := source.ReadRange(ctx, offset, length)
	if err != nil {
		return nil, err
	}
	buffered := bufio.NewReader(body)
	if _, err := buffered.Peek(1); err != nil {
		_ = body.Close()
		return nil, err
	}
	return readCloser{buffered, func() error {
		defer closed()
		return body.Close()
	}}, nil
}

func (s source) reach(ctx context.Context, from origin) (_ fetch.Source, release func(), err error) {
	if from.place.Source != nil {
		return from.place.Source(s.blob), func() {}, nil
	}
	registries := s.catalog.registries
	if release, err = registries.acquire(ctx, from.repository); err != nil {
		return nil, nil, err
	}
	hosts := registries.Resolver(from.repository, false, registries.liveSessions(ctx, from.sessions)).HostsFunc
	if s.skips {
		return fetch.Registry(hosts, from.repository.Name, s.blob), release, nil
	}
	return fetch.StrictRegistry(hosts, from.repository.Name, s.blob), release, nil
}
