package fetch_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// metered is a source that tracks how much of its open range is unread.
type metered struct {
	*blob
	open *bytes.Reader
}

func (m *metered) ReadRange(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	m.requests++
	m.sent += int(length)
	m.open = bytes.NewReader(m.data[offset:][:length])
	return io.NopCloser(m.open), m.err
}

func openBuffered(t *testing.T, size int) (*metered, *fetch.Buffered) {
	source := &metered{blob: &blob{data: harness.Content(1, size)}}
	reader := fetch.NewBuffered(t.Context(), source, int64(size))
	t.Cleanup(func() { require.NoError(t, reader.Close()) })
	return source, reader
}

// requireRead checks the result of a read, and that the reader stays within its memory limit.
func requireRead(t *testing.T, source *metered, reader *fetch.Buffered, offset, length int) {
	t.Helper()
	dest, want := make([]byte, length), source.data[offset:min(offset+length, len(source.data))]
	n, err := reader.ReadAt(dest, int64(offset))
	if len(want) < length {
		require.Equal(t, io.EOF, err)
	} else {
		require.NoError(t, err)
	}
	require.True(t, bytes.Equal(want, dest[:n]), "%d bytes at %d", length, offset)
	require.LessOrEqual(t, reader.HeldBytes()+min(source.open.Len(), fetch.MaxInFlight), 4<<20)
}

func TestSequentialReadsCostOneRange(t *testing.T) {
	for _, length := range []int{5111, 32 << 10, 5 << 20} {
		source, reader := openBuffered(t, 9<<20+7)
		for offset := 0; offset < len(source.data); offset += length {
			requireRead(t, source, reader, offset, length)
		}
		require.Equal(t, 1, source.requests)
	}
}

func TestABlobThatFitsCostsOneRangeInAnyOrder(t *testing.T) {
	source, reader := openBuffered(t, fetch.MaxBuffered)
	random := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		requireRead(t, source, reader, random.IntN(len(source.data)), 1+random.IntN(5000))
	}
	require.Equal(t, 1, source.requests)
}

func TestScatteredReadsShareWindows(t *testing.T) {
	const size, window = 16 << 20, 512 << 10
	source, reader := openBuffered(t, size)
	random := rand.New(rand.NewPCG(2, 2))
	for range 2000 {
		place := []int{2 << 20, 9 << 20, 15 << 20}[random.IntN(3)]
		requireRead(t, source, reader, place+random.IntN(2*window-100), 100)
	}
	require.LessOrEqual(t, source.requests, 6)
	require.Equal(t, 6*window, source.sent)

	source, reader = openBuffered(t, size)
	for offset := size - 4096; offset > 0; offset -= 4096 {
		requireRead(t, source, reader, offset, 4096)
	}
	require.Equal(t, size/window, source.requests)
	require.Equal(t, size, source.sent)
}

func TestAnyMixOfReadsIsRightAndBounded(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 3))
		source, reader := openBuffered(t, 1+random.IntN(12<<20))
		for offset, reads := 0, 0; reads < 150; reads++ {
			if offset >= len(source.data) || random.IntN(3) == 0 {
				offset = random.IntN(len(source.data))
			}
			length := 1 + random.IntN(1<<random.IntN(23))
			requireRead(t, source, reader, offset, length)
			offset += length
		}
	}
}

func TestBufferedRecoversFromAFailedRange(t *testing.T) {
	source, reader := openBuffered(t, 1<<20)
	source.err = errors.New("refused")
	_, err := reader.ReadAt(make([]byte, 1), 5)
	require.ErrorIs(t, err, source.err)
	source.err = nil
	requireRead(t, source, reader, 5, 1<<20)
}

func TestBufferedDoesNotTakeAShortBlobForItsEnd(t *testing.T) {
	for _, offset := range []int64{0, 5} {
		_, err := fetch.NewBuffered(t.Context(), fetch.File(bytes.NewReader([]byte("short"))), 100).ReadAt(make([]byte, 10), offset)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}
}
