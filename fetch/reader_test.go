package fetch_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const pieceSize = 8 << 10

var errMismatch = errors.New("digest mismatch")

// pieces is a layout whose chunks are not compressed.
type pieces []fetch.Chunk

func (p pieces) Len() int                { return len(p) }
func (p pieces) Chunk(i int) fetch.Chunk { return p[i] }

func (p pieces) Decode(i int, encoded, scratch []byte) ([]byte, error) {
	if sha256.Sum256(encoded) != p[i].SHA256 {
		return nil, errMismatch
	}
	return append(scratch[:0], encoded...), nil
}

// blob is a source that counts its requests, and can block them or damage their responses.
type blob struct {
	data   []byte
	layout pieces
	gate   sync.RWMutex

	mu             sync.Mutex
	requests, sent int
	damaged        int // responses still to be damaged at damagedOffset
	damagedOffset  int64
	err            error
}

func newBlob(seed uint64, chunks int) *blob {
	b := &blob{data: harness.Content(seed, chunks*pieceSize)}
	for i := range chunks {
		b.layout = append(b.layout, fetch.Chunk{BlobOffset: int64(i * pieceSize), BlobLength: pieceSize, Size: pieceSize, SHA256: sha256.Sum256(b.piece(i))})
	}
	return b
}

func (b *blob) piece(i int) []byte { return b.data[i*pieceSize:][:pieceSize] }

func (b *blob) ReadRange(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	b.gate.RLock()
	defer b.gate.RUnlock()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.requests++
	b.sent += int(length)
	body := bytes.Clone(b.data[offset:][:length])
	if b.damaged > 0 && offset <= b.damagedOffset && b.damagedOffset < offset+length {
		b.damaged--
		body[b.damagedOffset-offset] ^= 1
	}
	return io.NopCloser(bytes.NewReader(body)), b.err
}

func openCache(t *testing.T, dir string, maxBytes int64) *fetch.Cache {
	t.Helper()
	cache, err := fetch.OpenCache(dir, maxBytes)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, cache.Close()) })
	return cache
}

func (b *blob) read(reader *fetch.Reader, i int) error {
	dest := make([]byte, pieceSize)
	_, err := reader.ReadChunk(context.Background(), i, dest, 0)
	if err == nil && !bytes.Equal(dest, b.piece(i)) {
		panic("wrong bytes were served")
	}
	return err
}

// readAll reads the chunks in order with a new Reader, and returns the number of requests and of bytes sent.
func (b *blob) readAll(t *testing.T, cache *fetch.Cache, chunks ...int) (requests, sent int) {
	t.Helper()
	b.requests, b.sent = 0, 0
	reader := fetch.NewReader("blob", b, b.layout, cache)
	for _, i := range chunks {
		require.NoError(t, b.read(reader, i))
	}
	require.NoError(t, reader.Close())
	return b.requests, b.sent
}

func upTo(n int) (all []int) {
	for i := range n {
		all = append(all, i)
	}
	return all
}

func TestSequentialReadingBecomesFewLargeRequests(t *testing.T) {
	b := newBlob(1, 2048)
	requests, sent := b.readAll(t, openCache(t, t.TempDir(), 0), upTo(2048)...)
	require.Less(t, requests, 30)
	require.Equal(t, len(b.data), sent, "every byte is fetched, and once")
}

func TestScatteredReadingFetchesLittleMore(t *testing.T) {
	b := newBlob(1, 2048)
	_, sent := b.readAll(t, openCache(t, t.TempDir(), 0), rand.New(rand.NewPCG(1, 1)).Perm(2048)[:40]...)
	require.LessOrEqual(t, sent, 4*40*pieceSize)
}

func TestReadersOfOneChunkShareARequest(t *testing.T) {
	b := newBlob(1, 1)
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	b.gate.Lock()
	// The first reader cancels its read. The other readers must still get their bytes.
	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := reader.ReadChunk(impatient, 0, make([]byte, 1), 0)
	require.ErrorIs(t, err, context.Canceled)
	var group errgroup.Group
	for range 20 {
		group.Go(func() error { return b.read(reader, 0) })
	}
	b.gate.Unlock()
	require.NoError(t, errors.Join(group.Wait(), reader.Close()))
	require.Equal(t, 1, b.requests)
}

func TestPrefetchMergesNeighboursAndRunsInParallel(t *testing.T) {
	b := newBlob(1, 200)
	var arrived sync.WaitGroup
	arrived.Add(2)
	together := sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		arrived.Done()
		arrived.Wait()
		return b.ReadRange(ctx, offset, length)
	})
	reader := fetch.NewReader("blob", together, b.layout, openCache(t, t.TempDir(), 0))
	wanted := []int{150, 3, 5, 4, 9, 151, 3}
	reader.Prefetch(wanted)
	for _, i := range wanted {
		require.NoError(t, b.read(reader, i))
	}
	require.NoError(t, reader.Close())
	require.Equal(t, [2]int{2, (7 + 2) * pieceSize}, [2]int{b.requests, b.sent})
}

type sourceFunc func(ctx context.Context, offset, length int64) (io.ReadCloser, error)

func (f sourceFunc) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return f(ctx, offset, length)
}

func TestConcurrentPartialReadsThroughATinyCache(t *testing.T) {
	b := newBlob(1, 256)
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 32*pieceSize))
	var group errgroup.Group
	for seed := range uint64(8) {
		group.Go(func() error {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 60 {
				i, offset, dest := random.IntN(256), random.IntN(pieceSize), make([]byte, random.IntN(2*pieceSize))
				n, err := reader.ReadChunk(t.Context(), i, dest, offset)
				if want := b.piece(i)[offset:]; err != nil || !bytes.Equal(dest[:n], want[:min(len(want), len(dest))]) {
					return errors.Join(errors.New("wrong read"), err)
				}
			}
			return nil
		})
	}
	require.NoError(t, errors.Join(group.Wait(), reader.Close()))
}

func TestDamagedChunkIsFetchedAgainAndNeverServed(t *testing.T) {
	b := newBlob(1, 3)
	b.damaged, b.damagedOffset = 1, pieceSize+5
	b.readAll(t, openCache(t, t.TempDir(), 0), 1)

	b.damaged = 1000
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	require.NoError(t, b.read(reader, 0), "its neighbours are sound")
	require.ErrorIs(t, b.read(reader, 1), errMismatch)
	require.NoError(t, b.read(reader, 2))
	require.NoError(t, reader.Close())
}

func TestFailureIsNotRemembered(t *testing.T) {
	b := newBlob(1, 1)
	b.err = errors.New("registry is down")
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	require.ErrorIs(t, b.read(reader, 0), b.err)
	b.err = nil
	require.NoError(t, errors.Join(b.read(reader, 0), reader.Close()))
}

func TestDenseReadingInAnyOrderEndsUpStreaming(t *testing.T) {
	b := newBlob(1, 4096)
	distant := sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		time.Sleep(20 * time.Millisecond)
		return b.ReadRange(ctx, offset, length)
	})
	reader := fetch.NewReader("blob", distant, b.layout, openCache(t, t.TempDir(), 0))
	for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(4096) {
		require.NoError(t, b.read(reader, i))
	}
	require.NoError(t, reader.Close())
	require.Less(t, b.requests, 200)
	require.Less(t, b.sent, len(b.data)*11/10)
}
