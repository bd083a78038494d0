package blobs

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// storedOr reads from the worker's store or from the Reader's own files if either has the blob, and otherwise from next.
func (r *Reader) storedOr(blob digest.Digest, next fetch.Source) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		if r.store != nil {
			if stored, err := r.store.ReaderAt(ctx, ocispec.Descriptor{Digest: blob}); err == nil {
				return readCloser{io.NewSectionReader(stored, offset, length), stored.Close}, nil
			}
		}
		if file, ok := r.files.Get(blob); ok {
			return io.NopCloser(io.NewSectionReader(file, offset, length)), nil
		}
		return next.ReadRange(ctx, offset, length)
	}
}

// IsStored reports whether the worker's store has a blob.
func (r *Reader) IsStored(ctx context.Context, blob digest.Digest) bool {
	if r.store == nil {
		return false
	}
	_, err := r.store.Info(ctx, blob)
	return err == nil
}

func (r *Reader) isOnThisMachine(ctx context.Context, blob digest.Digest) bool {
	_, isInFile := r.files.Get(blob)
	return isInFile || r.IsStored(ctx, blob)
}

// files holds whole blobs outside the worker's store, in unnamed temporary files. An evicted file is closed by
// the garbage collector once its last reader is done.
type files struct {
	*expirable.LRU[digest.Digest, *os.File]
	dir string // empty for $TMPDIR
}

func newFiles(dir string) *files {
	const maxFiles, lifetime = 128, time.Hour
	return &files{expirable.NewLRU[digest.Digest, *os.File](maxFiles, nil, lifetime), dir}
}

// fill stores the bytes that write produces, if they match the blob's digest.
func (f *files) fill(desc ocispec.Descriptor, write func(io.Writer) error) error {
	file, err := scratch.File(f.dir)
	if err != nil {
		return err
	}
	if err := writeVerified(file, desc.Digest, write); err != nil {
		return errors.Join(err, file.Close())
	}
	f.Add(desc.Digest, file)
	return nil
}

func writeVerified(dest io.Writer, blob digest.Digest, write func(io.Writer) error) error {
	verifier := blob.Verifier()
	if err := write(io.MultiWriter(dest, verifier)); err != nil || verifier.Verified() {
		return err
	}
	return mismatch(blob)
}

func mismatch(blob digest.Digest) error {
	return &layer.Error{Fault: layer.Corrupt, Blob: blob, Err: errors.New("it does not match its digest")}
}
