package fetch_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
)

func TestSequentialReadsCostOneRangeAndAJumpAnother(t *testing.T) {
	source := newBlob(1, 10)
	reader := fetch.NewSequential(t.Context(), source, int64(len(source.data)))
	defer reader.Close()
	var read bytes.Buffer
	_, err := io.CopyBuffer(struct{ io.Writer }{&read}, io.NewSectionReader(reader, 0, reader.Size()), make([]byte, 511))
	require.NoError(t, err)
	require.Equal(t, source.data, read.Bytes())
	require.Equal(t, 1, source.requests)

	last := make([]byte, 10)
	n, err := reader.ReadAt(last, reader.Size()-3)
	require.Equal(t, io.EOF, err)
	require.Equal(t, source.data[len(source.data)-3:], last[:n])
	require.Equal(t, 2, source.requests)
}

func TestSequentialDoesNotTakeAShortBlobForItsEnd(t *testing.T) {
	for _, offset := range []int64{0, 5} {
		_, err := fetch.NewSequential(t.Context(), fetch.File(bytes.NewReader([]byte("short"))), 100).ReadAt(make([]byte, 10), offset)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}
}

// cutShort ends every range after one piece.
type cutShort struct{ *blob }

func (c cutShort) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return c.blob.ReadRange(ctx, offset, min(length, pieceSize))
}

func TestResumingGoesOnAfterACutButNotAfterARefusal(t *testing.T) {
	source := newBlob(1, 3)
	read := make([]byte, len(source.data))
	reader := fetch.ReaderAt(t.Context(), fetch.Resuming(cutShort{source}))
	_, err := reader.ReadAt(read, 0)
	require.NoError(t, err)
	require.Equal(t, source.data, read)
	require.Equal(t, len(source.data), source.sent)

	source.requests, source.err = 0, errors.New("refused")
	_, err = reader.ReadAt(read, 0)
	require.ErrorIs(t, err, source.err)
	require.Equal(t, 1, source.requests)
}
