package stores

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
)

// LayoutPrefix starts the name of an OCI layout.
const LayoutPrefix = "oci:"

// DefaultTag is used when a layout is named without a tag.
const DefaultTag = "latest"

// Layout is a [Store] in a directory, such as a type=local cache.
type Layout struct {
	dir string
	// Name is the tag. If Name is empty, Resolve picks the only manifest, or else "latest", and sets Name.
	Name string

	mu sync.Mutex
	// staging holds new blobs until Tag is called, so that a failure leaves nothing behind.
	staging string
	created bool
}

// NewLayout parses a location of the form oci:DIR[:TAG]. It touches no file.
func NewLayout(location string) (*Layout, error) {
	l := &Layout{dir: strings.TrimPrefix(location, LayoutPrefix)}
	if i := strings.LastIndexByte(l.dir, ':'); i >= 0 && !strings.Contains(l.dir[i:], "/") {
		l.dir, l.Name = l.dir[:i], l.dir[i+1:]
	}
	if l.dir == "" {
		return nil, fmt.Errorf("%q names no directory: write oci:DIR or oci:DIR:TAG", location)
	}
	return l, nil
}

// Dir returns the layout's directory.
func (l *Layout) Dir() string { return l.dir }

func (l *Layout) String() string { return strings.TrimSuffix(LayoutPrefix+l.dir+":"+l.Name, ":") }

func (l *Layout) readIndex() (index ocispec.Index, err error) {
	file, err := os.Open(filepath.Join(l.dir, ocispec.ImageIndexFile))
	if err != nil {
		return index, fmt.Errorf("%s is not an OCI layout: %w", l.dir, err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxDocumentSize))
	if err == nil {
		err = json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &index)
	}
	if err != nil {
		return index, fmt.Errorf("%s is not valid: %w", file.Name(), err)
	}
	return index, nil
}

func tagOf(desc ocispec.Descriptor) string { return desc.Annotations[ocispec.AnnotationRefName] }

// Resolve implements [Store].
func (l *Layout) Resolve(context.Context) (ocispec.Descriptor, error) {
	index, err := l.readIndex()
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	if l.Name == "" && len(index.Manifests) == 1 {
		l.Name = tagOf(index.Manifests[0])
		return index.Manifests[0], nil
	}
	l.Name = cmp.Or(l.Name, DefaultTag)
	var tags []string
	for _, desc := range slices.Backward(index.Manifests) {
		if tagOf(desc) == l.Name || desc.Annotations[images.AnnotationImageName] == l.Name {
			return desc, nil
		}
		tags = append(tags, tagOf(desc))
	}
	slices.Sort(tags)
	return ocispec.Descriptor{}, fmt.Errorf("%s: the layout has no such tag, only %.100q", l, tags[:min(len(tags), 10)])
}

func blobPath(root string, blob digest.Digest) string {
	return filepath.Join(root, ocispec.ImageBlobsDir, blob.Algorithm().String(), blob.Encoded())
}

// Source implements [Store].
func (l *Layout) Source(blob ocispec.Descriptor) fetch.Source {
	return FileSource(blobPath(l.dir, blob.Digest))
}

// OpenDocument implements [Store].
func (l *Layout) OpenDocument(_ context.Context, desc ocispec.Descriptor) (io.ReadCloser, error) {
	return os.Open(blobPath(l.dir, desc.Digest))
}

// FileSource is a fetch.Source for the blob at a path. It keeps no file open between reads.
type FileSource string

// ReadRange implements fetch.Source.
func (path FileSource) ReadRange(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	file, err := os.Open(string(path))
	if err != nil {
		return nil, err
	}
	return struct {
		io.Reader
		io.Closer
	}{io.NewSectionReader(file, offset, length), file}, nil
}
