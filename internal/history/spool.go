package history

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// spool holds a bundle's blobs until the bundle is written. Its files are unnamed, so none is ever left behind.
type spool struct {
	dir string

	mu    sync.Mutex
	blobs map[digest.Digest]io.ReaderAt
	files []*os.File
}

func newSpool(dir string) *spool { return &spool{dir: dir, blobs: map[digest.Digest]io.ReaderAt{}} }

// newFile returns a temporary file that stays open until the spool is closed.
func (s *spool) newFile() (*os.File, error) {
	file, err := scratch.File(s.dir)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.files = append(s.files, file)
	return file, nil
}

func (s *spool) addDocument(mediaType string, document any) (ocispec.Descriptor, error) {
	text, err := json.MarshalIndent(document, "", "  ")
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(text), Size: int64(len(text))}
	s.keep(desc.Digest, bytes.NewReader(text))
	return desc, err
}

func (s *spool) keep(name digest.Digest, blob io.ReaderAt) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.blobs[name] = blob
}

func (s *spool) close() {
	for _, file := range s.files {
		_ = file.Close()
	}
}

// ReaderAt implements content.Provider. Reads fail once ctx is cancelled.
func (s *spool) ReaderAt(ctx context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	blob, held := s.blobs[desc.Digest]
	if !held {
		return nil, fmt.Errorf("blob %s: %w", desc.Digest, errdefs.ErrNotFound)
	}
	return spooled{ctx, blob, desc.Size}, nil
}

// Info implements content.InfoProvider, for an exporter that looks only for labels.
func (s *spool) Info(_ context.Context, name digest.Digest) (content.Info, error) {
	return content.Info{Digest: name}, nil
}

type spooled struct {
	ctx  context.Context
	blob io.ReaderAt
	size int64
}

func (s spooled) ReadAt(dest []byte, offset int64) (int, error) {
	if err := context.Cause(s.ctx); err != nil {
		return 0, err
	}
	return s.blob.ReadAt(dest, offset)
}

func (s spooled) Size() int64 { return s.size }
func (spooled) Close() error  { return nil }
