package compress

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

// This is version 1 of the header, as released. Never change it.
const frozenGzipHeader = "\x1f\x8b\x08\x10\x00\x00\x00\x00\x00\xfflazylayer\x00"

func TestOurGzipIsToldFromStocksByItsFrozenHeader(t *testing.T) {
	var ours, stocks bytes.Buffer
	text := bytes.Repeat([]byte("lazylayer"), gzipBlockSize)
	own, err := newGzipEncoder(&ours, defaultGzipLevel)
	require.NoError(t, err)
	for _, encoder := range []io.WriteCloser{own, gzip.NewWriter(&stocks)} {
		_, err := encoder.Write(text)
		require.NoError(t, errors.Join(err, encoder.Close(), encoder.Close()))
	}
	require.Equal(t, frozenGzipHeader, ours.String()[:len(frozenGzipHeader)])
	for blob, want := range map[*bytes.Buffer]bool{&ours: true, &stocks: false, bytes.NewBufferString("short"): false} {
		got, err := IsParallelGzip(bytes.NewReader(blob.Bytes()), int64(blob.Len()))
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
}

// synctest fails if a goroutine is left.
func TestAGzipThatCannotBeWrittenFailsAndLeavesNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		read, blob := io.Pipe()
		go func() {
			_, _ = io.CopyN(io.Discard, read, 100)
			read.CloseWithError(errors.New("disk full"))
		}()
		encoder, err := newGzipEncoder(blob, defaultGzipLevel)
		require.NoError(t, err)
		_, _ = encoder.Write(make([]byte, 20*gzipBlockSize))
		require.ErrorContains(t, encoder.Close(), "disk full")
	})
}
