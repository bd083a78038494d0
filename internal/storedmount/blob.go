package storedmount

import (
	"archive/tar"
	"bufio"
	"bytes"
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

// writeBlob compresses the files that fill adds.
func writeBlob(dest io.Writer, fill func(*tar.Writer) error) (Blob, index.Ref, error) {
	blobHash, tarHash := digest.SHA256.Digester(), digest.SHA256.Digester()
	reader, writer := io.Pipe()
	var ref index.Ref
	var group errgroup.Group
	group.Go(func() (err error) {
		ref, err = index.Write(io.MultiWriter(dest, blobHash.Hash()), reader, index.DefaultLevel)
		reader.CloseWithError(err)
		return err
	})
	buffered := bufio.NewWriterSize(io.MultiWriter(writer, tarHash.Hash()), 256<<10)
	archive := tar.NewWriter(buffered)
	err := fill(archive)
	if err == nil {
		err = errors.Join(archive.Close(), buffered.Flush())
	}
	writer.CloseWithError(err)
	if compressErr := group.Wait(); err == nil {
		err = compressErr
	}
	return Blob{blobHash.Digest(), ref.BlobSize, tarHash.Digest()}, ref, err
}

// document is a file in a blob that is always read whole.
type document struct {
	name string
	text []byte
}

// newDocuments returns a blob that holds the documents, and the blob's bytes.
func newDocuments(documents ...document) (Blob, []byte, error) {
	var stored bytes.Buffer
	blob, _, err := writeBlob(&stored, func(archive *tar.Writer) error {
		for _, d := range documents {
			if err := archive.WriteHeader(&tar.Header{Name: d.name, Mode: 0o600, Size: int64(len(d.text))}); err != nil {
				return err
			}
			if _, err := archive.Write(d.text); err != nil {
				return err
			}
		}
		return nil
	})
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
	return io.ReadAll(archive)
}

// readPack calls each for every file of a pack, in order. The contents passed to each are not verified until
// readPack has returned nil.
func readPack(ctx context.Context, pack Blob, sources Sources, each func(number int, size int64, content io.Reader) error) error {
	body, err := sources(pack.Digest).ReadRange(ctx, 0, pack.Size)
	if err != nil {
		return err
	}
	defer body.Close()
	verifier := pack.Digest.Verifier()
	decompressed := index.Decompress(io.TeeReader(body, verifier))
	defer decompressed.Close()
	archive := tar.NewReader(decompressed)
	for number := 0; err == nil; number++ {
		var header *tar.Header
		header, err = archive.Next()
		if err == nil {
			err = errors.Join(context.Cause(ctx), each(number, header.Size, archive))
		}
	}
	if err == io.EOF { //nolint:errorlint // the tar's own end, and no error that wraps one
		_, err = io.Copy(io.Discard, decompressed)
		if err == nil && !verifier.Verified() {
			err = errWrongDigest
		}
	}
	if err != nil {
		return fmt.Errorf("pack %s: %w", pack.Digest, err)
	}
	return nil
}
