package fetch_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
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

// pieces is a layout whose chunks are stored as they are.
type pieces []fetch.Chunk

func (p pieces) Len() int                { return len(p) }
func (p pieces) Chunk(i int) fetch.Chunk { return p[i] }

func (p pieces) Decode(i int, encoded, scratch []byte) ([]byte, error) {
	if sha256.Sum256(encoded) != p[i].SHA256 {
		return nil, errMismatch
	}
	return append(scratch[:0], encoded...), nil
}

// blob is a source that counts its requests, and can hold them back or damage them.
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

// readAll reads the chunks in turn with a new Reader, and returns what that cost.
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
	// The first reader gives up, which must not cost the others their bytes.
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

func TestCacheServesOtherBlobsAndLaterProcesses(t *testing.T) {
	dir := t.TempDir()
	newBlob(1, 50).readAll(t, openCache(t, dir, 0), upTo(50)...)
	_, sent := newBlob(1, 51).readAll(t, openCache(t, dir, 0), upTo(51)...)
	require.Equal(t, pieceSize, sent)
}

func TestDamagedCacheOnlyCostsRequests(t *testing.T) {
	for name, damage := range map[string]func(path string) error{
		"flipped": func(path string) error {
			data, _ := os.ReadFile(path)
			for i := 0; i < len(data); i += 101 {
				data[i] ^= 0x80
			}
			return os.WriteFile(path, data, 0o600)
		},
		"truncated": func(path string) error { return os.Truncate(path, 100) },
		"deleted":   os.Remove,
	} {
		for _, pattern := range []string{"*.pack", "*.records"} {
			t.Run(name+" "+pattern, func(t *testing.T) {
				b, dir := newBlob(1, 20), t.TempDir()
				running := openCache(t, dir, 0)
				b.readAll(t, running, upTo(20)...)
				files, _ := filepath.Glob(filepath.Join(dir, "*", pattern))
				require.Len(t, files, 1)
				require.NoError(t, damage(files[0]))
				restarted := openCache(t, dir, 0)
				requests, _ := b.readAll(t, restarted, upTo(20)...)
				require.Positive(t, requests)
				requests, _ = b.readAll(t, restarted, upTo(20)...)
				require.Zero(t, requests, "the cache has mended itself")
				b.readAll(t, running, upTo(20)...)
			})
		}
	}
}

func TestReadsGoOnWhenTheCacheCannotBeWritten(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "root")
	cache := openCache(t, dir, 0)
	require.NoError(t, errors.Join(os.RemoveAll(dir), os.WriteFile(dir, nil, 0o600)))
	newBlob(1, 10).readAll(t, cache, upTo(10)...)
}

func TestCacheStaysUnderItsCap(t *testing.T) {
	const maxBytes = 128 * pieceSize
	dir := t.TempDir()
	cache := openCache(t, dir, maxBytes)
	for seed := range uint64(10) {
		newBlob(seed, 40).readAll(t, cache, upTo(40)...)
	}
	packs, _ := filepath.Glob(filepath.Join(dir, "*", "*.pack"))
	var total int64
	for _, pack := range packs {
		info, err := os.Stat(pack)
		require.NoError(t, err)
		require.Equal(t, os.FileMode(0o600), info.Mode())
		total += info.Size()
	}
	require.LessOrEqual(t, total, int64(maxBytes))
	requests, _ := newBlob(9, 40).readAll(t, cache, upTo(40)...)
	require.Zero(t, requests, "the newest chunks stay")
}

// The fixture is frozen: every later release must read it.
func TestVersion1CacheFixture(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata")))
	requests, _ := newBlob(1, 2).readAll(t, openCache(t, dir, 0), 0, 1)
	require.Zero(t, requests)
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

func TestALyingBlobCannotPoisonTheCache(t *testing.T) {
	cache := openCache(t, t.TempDir(), 0)
	honest, lying := newBlob(1, 4), newBlob(2, 4)
	reader := fetch.NewReader("blob", lying, honest.layout, cache)
	require.NoError(t, errors.Join(reader.Complete(t.Context(), 0), reader.Close()))
	_, sent := honest.readAll(t, cache, upTo(4)...)
	require.Equal(t, len(honest.data), sent)
}
