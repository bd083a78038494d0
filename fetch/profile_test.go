package fetch_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

func (b *blob) record(t *testing.T, chunks ...int) string {
	t.Helper()
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	for _, i := range chunks {
		require.NoError(t, b.read(reader, i))
	}
	require.NoError(t, reader.Close())
	b.requests, b.sent = 0, 0
	return profileOf(reader)
}

func profileOf(reader *fetch.Reader) string {
	return profiles.Encode(profiles.InferWarmed(fetch.ReadsSince([]*fetch.Reader{reader}, 0)[0], reader.Waves()))
}

func replay(reader *fetch.Reader, profile string) error {
	waveOf, err := profiles.Decode(profile, len(reader.Waves()))
	fetch.Replay([]fetch.Plan{{Reader: reader, Waves: waveOf}})
	return err
}

// requireReplay checks that the profile fetches the given chunks before any read. between is the number of
// other chunks that are fetched because they lie between the given ones.
func (b *blob) requireReplay(t *testing.T, profile string, between int, chunks ...int) {
	t.Helper()
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	require.NoError(t, replay(reader, profile))
	want := float64(len(chunks)+between) / float64(len(b.layout))
	require.Eventually(t, func() bool { return reader.CachedShare() >= want }, time.Minute, time.Millisecond)
	b.err = errors.New("it was not prefetched")
	for _, i := range chunks {
		require.NoError(t, b.read(reader, i))
	}
	require.NoError(t, reader.Close())
	require.InDelta(t, want, reader.CachedShare(), 1e-9)
}

func TestReplayFetchesWhatWasReadInFewRequests(t *testing.T) {
	b := newBlob(1, 1024)
	read := append([]int{900, 1000}, rand.New(rand.NewPCG(1, 1)).Perm(400)[:200]...)
	b.requireReplay(t, b.record(t, read...), slices.Max(read[2:])-slices.Min(read)+1-200, read...)
	require.LessOrEqual(t, b.requests, 4)
}

// The profile's text is frozen, because registries store profiles in this format.
func TestVersion1Profile(t *testing.T) {
	newBlob(1, 40).requireReplay(t, "v1:Y2Bg42bACRjhLAA", 26, 30, 2, 3)
}

func TestUnusableProfilesAreLeftOut(t *testing.T) {
	b := newBlob(1, 40)
	sound := b.record(t, 1, 2, 3)
	for _, profile := range []string{"v2:" + sound[3:], "v1:", "v1:!!", sound[:len(sound)/2], newBlob(1, 41).record(t, 1), newBlob(1, 39).record(t, 1)} {
		reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
		require.Error(t, replay(reader, profile), profile)
		require.NoError(t, errors.Join(b.read(reader, 7), reader.Close()))
	}
	require.Empty(t, b.record(t))
}

func TestReadsOvertakeAReplayThatGoesInOrderOfUse(t *testing.T) {
	const chunks, urgent = 4096, 5
	b := newBlob(1, chunks)
	var backwards []int
	for i := range chunks {
		backwards = append(backwards, chunks-1-i)
	}
	profile := b.record(t, backwards...)
	asked := make(chan int64, chunks)
	stuck := sourceFunc(func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		if offset == urgent*pieceSize {
			return b.ReadRange(ctx, offset, length)
		}
		asked <- offset
		<-ctx.Done()
		return nil, ctx.Err()
	})
	reader := fetch.NewReader("blob", stuck, b.layout, openCache(t, t.TempDir(), 0))
	require.NoError(t, replay(reader, profile))
	for range 3 {
		require.GreaterOrEqual(t, <-asked, int64(len(b.data)/2), "what was read first must be asked for first")
	}
	require.NoError(t, b.read(reader, urgent))
	require.Empty(t, asked, "speculation must leave room on the link")
	require.NoError(t, reader.Close())
}

func TestCompleteFetchesOnlyWhatIsMissingAndLeavesNoProfile(t *testing.T) {
	cache := openCache(t, t.TempDir(), 0)
	newBlob(1, 500).readAll(t, cache, upTo(500)...)
	b := newBlob(1, 600)
	reader := fetch.NewReader("blob", b, b.layout, cache)
	require.NoError(t, reader.Complete(t.Context(), 0))
	require.True(t, reader.IsCached(599))
	require.NoError(t, reader.Close())
	require.Equal(t, 100*pieceSize, b.sent)
	require.Empty(t, profileOf(reader))
}

func TestWarmedChunksFareAsTheirWitnesses(t *testing.T) {
	b := newBlob(1, 40)
	reader := fetch.NewReader("blob", b, b.layout, openCache(t, t.TempDir(), 0))
	require.NoError(t, replay(reader, b.record(t, 1, 2, 3, 20, 21, 22)))
	for _, i := range []int{2, 3, 21, 22} {
		_, err := reader.WarmChunk(t.Context(), i, make([]byte, pieceSize), 0)
		require.NoError(t, err)
	}
	require.NoError(t, errors.Join(b.read(reader, 20), reader.Close()))
	b.requireReplay(t, profileOf(reader), 0, 20, 21, 22)
}
