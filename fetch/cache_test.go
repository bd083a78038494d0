package fetch_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
)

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
	packs, _ := filepath.Glob(filepath.Join(dir, "*", "*"))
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
	cache := openCache(t, dir, 0)
	cache.RemoveAllBut([]string{"blob"})
	requests, _ := newBlob(1, 2).readAll(t, cache, 0, 1)
	require.Zero(t, requests)
}

func TestALyingBlobCannotPoisonTheCache(t *testing.T) {
	cache := openCache(t, t.TempDir(), 0)
	honest, lying := newBlob(1, 4), newBlob(2, 4)
	reader := fetch.NewReader("blob", lying, honest.layout, cache)
	require.NoError(t, errors.Join(reader.Complete(t.Context(), 0), reader.Close()))
	_, sent := honest.readAll(t, cache, upTo(4)...)
	require.Equal(t, len(honest.data), sent)
}

func TestChunksAreRemovedWithTheirBlob(t *testing.T) {
	dir, names := t.TempDir(), []string{"kept", "removed", "unlisted"}
	held := func(cache *fetch.Cache, fill bool) (shares []float64) {
		for seed, name := range names {
			b := newBlob(uint64(seed), 4)
			reader := fetch.NewReader(name, b, b.layout, cache)
			if fill {
				require.NoError(t, reader.Complete(t.Context(), 0))
			}
			require.NoError(t, reader.Close())
			shares = append(shares, reader.CachedShare())
		}
		return shares
	}
	running := openCache(t, dir, 0)
	held(running, true)
	running.Remove("removed")
	require.Equal(t, []float64{1, 0, 1}, held(running, false))
	openCache(t, dir, 0).RemoveAllBut(names[:2])
	require.Equal(t, []float64{1, 0, 0}, held(openCache(t, dir, 0), false))
	files, _ := filepath.Glob(filepath.Join(dir, "*", "*"))
	require.Len(t, files, 2)
}
