package storedmount

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// Blob describes a blob of a cache mount. The blob is a zstd-compressed tar, so that every registry and scanner
// accepts it as a layer.
type Blob struct {
	Digest digest.Digest `json:"digest"`
	Size   int64         `json:"size"`
	DiffID digest.Digest `json:"diffID"`
}

// The values of manifests.CacheMountAnnotation. They are for the tools; a daemon uses the cache's records instead.
const (
	TableRole = "table-v1"
	partRole  = "part-v1"
)

// Sources returns the source of each blob. The bytes from those sources are not verified.
type Sources func(digest.Digest) fetch.Source

// BlobOf returns the Blob that a descriptor describes.
func BlobOf(desc ocispec.Descriptor) Blob {
	return Blob{desc.Digest, desc.Size, manifests.DiffID(desc)}
}

// Descriptor returns the descriptor under which a cache lists the blob.
func (b Blob) Descriptor() ocispec.Descriptor {
	return ocispec.Descriptor{
		MediaType: ocispec.MediaTypeImageLayerZstd, Digest: b.Digest, Size: b.Size,
		Annotations: map[string]string{labels.LabelUncompressed: b.DiffID.String(), manifests.CacheMountAnnotation: partRole},
	}
}

func (b Blob) isValid() bool {
	return b.Digest.Validate() == nil && b.DiffID.Validate() == nil && b.Size > 0
}

var errWrongDigest = fmt.Errorf("it is %w: it does not match its digest", index.ErrCorrupt)

// blobWriter compresses the files that are added to it.
type blobWriter struct {
	archive           *tar.Writer
	buffered          *bufio.Writer
	pipe              *io.PipeWriter
	blobHash, tarHash digest.Digester
	compressing       errgroup.Group
	ref               index.Ref
}

func newBlobWriter(dest io.Writer) *blobWriter {
	reader, writer := io.Pipe()
	w := &blobWriter{pipe: writer, blobHash: digest.SHA256.Digester(), tarHash: digest.SHA256.Digester()}
	w.compressing.Go(func() (err error) {
		w.ref, err = index.Write(io.MultiWriter(dest, w.blobHash.Hash()), reader, index.DefaultLevel)
		reader.CloseWithError(err)
		return err
	})
	w.buffered = bufio.NewWriterSize(io.MultiWriter(writer, w.tarHash.Hash()), 256<<10)
	w.archive = tar.NewWriter(w.buffered)
	return w
}

func (w *blobWriter) add(header *tar.Header, content []byte) error {
	if err := w.archive.WriteHeader(header); err != nil {
		return err
	}
	_, err := w.archive.Write(content)
	return err
}

// finish must always be called. It returns failure, unless that is nil.
func (w *blobWriter) finish(failure error) (Blob, index.Ref, error) {
	if failure == nil {
		failure = errors.Join(w.archive.Close(), w.buffered.Flush())
	}
	w.pipe.CloseWithError(failure)
	err := w.compressing.Wait()
	return Blob{w.blobHash.Digest(), w.ref.BlobSize, w.tarHash.Digest()}, w.ref, cmp.Or(failure, err)
}

// document is a file in a blob that is always read whole.
type document struct {
	name string
	text []byte
}

// newDocuments returns a blob that holds the documents, and the blob's bytes.
func newDocuments(documents ...document) (Blob, []byte, error) {
	var stored bytes.Buffer
	var err error
	w := newBlobWriter(&stored)
	for i := 0; err == nil && i < len(documents); i++ {
		d := documents[i]
		err = w.add(&tar.Header{Name: d.name, Mode: 0o600, Size: int64(len(d.text))}, d.text)
	}
	blob, _, err := w.finish(err)
	return blob, stored.Bytes(), err
}

// fetchDocument returns the blob as it is stored, unverified.
func fetchDocument(ctx context.Context, blob Blob, sources Sources, limit int64) ([]byte, error) {
	if !blob.isValid() || blob.Size > limit {
		return nil, fmt.Errorf("blob %.100q is not valid, or has more than %d bytes", blob.Digest, limit)
	}
	stored := make([]byte, blob.Size)
	_, err := fetch.ReaderAt(ctx, sources(blob.Digest)).ReadAt(stored, 0)
	return stored, err
}

// openDocument returns the document at a position in a blob.
func openDocument(position int, blob Blob, stored []byte, limit int64) ([]byte, error) {
	if blob.Digest.Algorithm().FromBytes(stored) != blob.Digest {
		return nil, errWrongDigest
	}
	decompressed := index.Decompress(bytes.NewReader(stored))
	defer decompressed.Close()
	archive := tar.NewReader(decompressed)
	header, err := archive.Next()
	for ; position > 0 && err == nil; position-- {
		header, err = archive.Next()
	}
	if err != nil {
		return nil, fmt.Errorf("it is %w: %w", index.ErrCorrupt, err)
	} else if header.Size > limit {
		return nil, fmt.Errorf("it has %d bytes, and the limit is %d", header.Size, limit)
	}
	text := make([]byte, header.Size)
	_, err = io.ReadFull(archive, text)
	return text, err
}
