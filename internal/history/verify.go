package history

import (
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// verifyingReader returns io.EOF only if the bytes read match the wanted blob. After an error, every read
// returns that error.
type verifyingReader struct {
	blob  io.Reader
	want  ocispec.Descriptor
	got   digest.Digester
	heard func(expected, arrived int64)
	err   error
}

func (v *verifyingReader) Read(dest []byte) (n int, err error) {
	if v.err != nil {
		return 0, v.err
	}
	n, v.err = v.blob.Read(dest)
	v.got.Hash().Write(dest[:n])
	v.heard(0, int64(n))
	switch {
	case errors.Is(v.err, io.ErrUnexpectedEOF):
		v.err = fmt.Errorf("digest mismatch: the builder has fewer than its %d bytes", v.want.Size)
	case errors.Is(v.err, io.EOF) && v.got.Digest() != v.want.Digest:
		v.err = fmt.Errorf("digest mismatch: what the builder sent is %s", v.got.Digest())
	}
	return n, v.err
}
