package origin

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
)

var errNoLocation = errors.New("no build has said where this blob is: import its cache again")

// Source reads a blob from the worker's store if it is there, and otherwise
// from the first of its locations that answers.
func (c *Catalog) Source(blob digest.Digest) fetch.Source {
	return MarkSourceErrors(blob, source{catalog: c, blob: blob})
}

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
	for _, from := range known.locations {
		body, err := s.readFrom(ctx, from, offset, length)
		if err == nil {
			return body, nil
		}
		if WantsWhole(err) {
			wholeErr := s.downloadWhole(ctx, known.description.Index.BlobSize, err)
			if wholeErr == nil || errors.Is(err, fetch.ErrNoRanges) {
				s.skips = true
				return s.ReadRange(ctx, offset, length)
			}
			err = wholeErr
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, cmp.Or(firstErr, errNoLocation)
}

// WantsWhole reports whether a range failed because its blob is better downloaded whole.
func WantsWhole(err error) bool {
	return errors.Is(err, fetch.ErrNoRanges) || errors.Is(err, fetch.ErrThrottled)
}

// downloadWhole makes one download serve all ranges, those that wait meanwhile too.
func (s source) downloadWhole(ctx context.Context, size int64, why error) error {
	if size <= 0 {
		return why
	}
	_, err := s.catalog.downloads.Do(ctx, s.blob.String(), func(ctx context.Context) (none struct{}, err error) {
		if s.catalog.IsStored(ctx, s.blob) {
			return none, nil
		}
		if err = s.catalog.Download(ctx, s.blob, size, io.Discard); err == nil {
			s.catalog.table.DownloadedWhole(s.blob, why)
			logrus.Warnf("layer %s was downloaded whole: %v", s.blob, why)
		}
		return none, err
	})
	return err
}

func (s source) readFrom(ctx context.Context, from knownLocation, offset, length int64) (io.ReadCloser, error) {
	body, err := ReadBegun(ctx, Metered(s.catalog.table, s.blob, s.reach(ctx, from)), offset, length)
	if err != nil {
		return nil, err
	}
	if from.Store == nil {
		s.catalog.noteServed(s.blob, from.Repository)
	}
	return body, nil
}

// ReadBegun returns a range only once its first byte is there, so that another source can
// be tried if it fails.
func ReadBegun(ctx context.Context, source fetch.Source, offset, length int64) (io.ReadCloser, error) {
	body, err := source.ReadRange(ctx, offset, length)
	if err != nil {
		return nil, err
	}
	buffered := bufio.NewReader(body)
	if _, err := buffered.Peek(1); err != nil {
		_ = body.Close()
		return nil, err
	}
	return readCloser{buffered, body.Close}, nil
}

func (s source) reach(ctx context.Context, from knownLocation) fetch.Source {
	if from.Store != nil {
		return from.Store.Source(s.blob)
	}
	registries := s.catalog.registries
	hosts := registries.Resolver(from.Repository, false, registries.liveSessions(ctx, from.Sessions)).HostsFunc
	if s.skips {
		return registries.ranges.Registry(hosts, from.Repository.Name, s.blob)
	}
	return registries.ranges.StrictRegistry(hosts, from.Repository.Name, s.blob)
}
