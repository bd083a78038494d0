package fetch_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// watched calls see with each request.
type watched struct {
	fetch.Source
	see func(ctx context.Context, offset, length int64)
}

func (w watched) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	w.see(ctx, offset, length)
	return w.Source.ReadRange(ctx, offset, length)
}

func TestNoByteIsFetchedTwiceAndAllThatArrivedIsHeld(t *testing.T) {
	for seed := range uint64(20) {
		random, b := rand.New(rand.NewPCG(seed, 0)), newBlob(seed, 600)
		// The deleted chunks become the gaps between the remaining chunks.
		layout := slices.DeleteFunc(slices.Clone(b.layout), func(fetch.Chunk) bool { return random.IntN(3) == 0 })
		var mu sync.Mutex
		times := make([]int, len(b.layout))
		cache := openCache(t, t.TempDir(), 0)
		reader := fetch.NewReader("blob", watched{b, func(_ context.Context, offset, length int64) {
			mu.Lock()
			defer mu.Unlock()
			for i := offset / pieceSize; i < (offset+length)/pieceSize; i++ {
				times[i]++
			}
		}}, layout, cache)
		for range random.IntN(60) {
			if random.IntN(4) == 0 {
				reader.Prefetch(random.Perm(len(layout))[:5])
			}
			_, err := reader.ReadChunk(t.Context(), random.IntN(len(layout)), make([]byte, pieceSize), 0)
			require.NoError(t, err)
		}
		require.NoError(t, reader.Close())
		require.LessOrEqual(t, slices.Max(times), 1, "seed %d", seed)

		later := fetch.NewReader("blob", nil, layout, cache)
		for offset, length := range later.Held() {
			var held bytes.Buffer
			require.NoError(t, later.WriteHeld(&held, offset, length))
			require.True(t, bytes.Equal(b.data[offset:][:length], held.Bytes()), "seed %d", seed)
			clear(times[offset/pieceSize:][:length/pieceSize])
		}
		require.Zero(t, slices.Max(times), "seed %d", seed)
	}
}

func TestAChunkFromAnotherBlobIsNotTakenForThisOnes(t *testing.T) {
	b, cache := newBlob(1, 1), openCache(t, t.TempDir(), 0)
	b.readAll(t, cache, 0)
	// The other blob has a chunk with the same content and length, but compressed differently.
	other := fetch.NewReader("other", fetch.File(bytes.NewReader(make([]byte, 3*pieceSize))), pieces{
		{BlobLength: pieceSize, SHA256: [32]byte{1}}, {BlobOffset: pieceSize, BlobLength: pieceSize, SHA256: b.layout[0].SHA256}, {BlobOffset: 2 * pieceSize, BlobLength: pieceSize, SHA256: [32]byte{2}},
	}, cache)
	require.NoError(t, other.Complete(t.Context(), 0))
	require.NoError(t, other.Close())
	require.Error(t, fetch.NewReader("blob", nil, b.layout, cache).WriteHeld(io.Discard, 0, pieceSize))
}

func TestAPrefetchBecomesUrgentWhenItIsWaitedFor(t *testing.T) {
	b, asked := newBlob(1, 10), make(chan *ranges.Priority, 1)
	reader := fetch.NewReader("blob", watched{b, func(ctx context.Context, _, _ int64) {
		asked <- ranges.PriorityOf(ctx)
		<-ranges.PriorityOf(ctx).Raised()
	}}, b.layout, openCache(t, t.TempDir(), 0))
	reader.Prefetch([]int{1, 2})
	require.False(t, (<-asked).IsUrgent())
	require.NoError(t, b.read(reader, 2))
	require.NoError(t, reader.Close())
}

// testdata/gaps-v1 holds the cache left by reading the second chunk of the blob "AB123CD45". Never regenerate it.
func TestVersion1Gaps(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(dir, "chunks-v1"), os.DirFS("testdata/gaps-v1")))
	reader := fetch.NewReader("blob", nil, pieces{
		{BlobOffset: 2, BlobLength: 3, Size: 3, SHA256: sha256.Sum256([]byte("123"))}, {BlobOffset: 7, BlobLength: 2, Size: 2, SHA256: sha256.Sum256([]byte("45"))},
	}, openCache(t, dir, 0))
	require.Equal(t, map[int64]int64{5: 4}, maps.Collect(reader.Held()))
	var held bytes.Buffer
	require.NoError(t, reader.WriteHeld(&held, 5, 4))
	require.Equal(t, "CD45", held.String())
}
