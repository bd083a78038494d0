package origin

import (
	"errors"
	"io"
	"os"
	"time"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// files holds whole blobs outside the worker's store, in unnamed temporary files. An evicted file is closed by
// the garbage collector once its last reader is done.
type files struct {
	*expirable.LRU[digest.Digest, *os.File]
	dir string // empty for $TMPDIR
}

func newFiles() *files {
	const maxFiles, lifetime = 128, time.Hour
	return &files{LRU: expirable.NewLRU[digest.Digest, *os.File](maxFiles, nil, lifetime)}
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
