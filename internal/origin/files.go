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

// files holds whole blobs outside the worker's store. They have no name, and
// one that is dropped is closed by the collector, after its last reader.
type files struct {
	*expirable.LRU[digest.Digest, *os.File]
	dir string // empty for $TMPDIR
}

func newFiles() *files {
	const maxFiles, lifetime = 128, time.Hour
	return &files{LRU: expirable.NewLRU[digest.Digest, *os.File](maxFiles, nil, lifetime)}
}

// fill keeps what write gives it, if that matches the blob's digest.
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
