package exporter

import (
	"context"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// faultyStore injects faults, and counts what it is sent.
type faultyStore struct {
	backend.Layout
	refusedBlob string
	answer      func(backend.Listing, backend.Document) error

	mu        sync.Mutex
	has       map[digest.Digest]bool
	puts      map[digest.Digest]int
	manifests map[digest.Digest]int
	committed backend.Document
}

func (s *faultyStore) Has(_ context.Context, blob ocispec.Descriptor) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.has[blob.Digest], nil
}

func (s *faultyStore) Put(_ context.Context, blob backend.Upload) error {
	content, err := blob.Open()
	if err == nil {
		_, err = io.Copy(io.Discard, content)
	}
	if blob.Digest == digest.FromString(s.refusedBlob) {
		err = ranges.Status(http.StatusRequestEntityTooLarge)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.puts[blob.Digest]++
	s.has[blob.Digest] = err == nil
	return err
}

func (*faultyStore) String() string { return "" }

func (*faultyStore) Read(context.Context) (sharedcache.Snapshot, error) {
	return sharedcache.Snapshot{}, nil
}

func (s *faultyStore) Commit(_ context.Context, listing backend.Listing, manifest backend.Document, _ *string) (string, error) {
	s.manifests[manifest.Digest]++
	for blob := range listing.Blobs {
		if !s.has[blob] {
			return "", ranges.Status(http.StatusBadRequest)
		}
	}
	if s.answer != nil {
		if err := s.answer(listing, manifest); err != nil {
			return "", err
		}
	}
	s.committed = manifest
	return "", nil
}

// export writes a plan. It checks that no blob was sent twice, and that the store ends up with the plan that is returned.
func (s *faultyStore) export(t *testing.T, whole plan, justServed func(digest.Digest) bool) (plan, error) {
	s.Layout, _ = backend.ParseLayout(nil)
	s.has, s.puts, s.manifests = map[digest.Digest]bool{}, map[digest.Digest]int{}, map[digest.Digest]int{}
	u := new(Exporter).newUploader(backend.Target{Store: s, Slots: semaphore.NewWeighted(2), ChecksDigests: true, JustServed: justServed})
	written, err := writeWhatFits(whole, func(p plan) error { return u.write(t.Context(), p, &destination{Name: s}) })
	for blob, count := range s.puts {
		require.Equal(t, 1, count, blob)
	}
	if err == nil {
		listing, _ := written.listing(t.Context())
		documents, _ := s.Encode(t.Context(), listing)
		require.Equal(t, string(documents.Manifest.Text), string(s.committed.Text))
	}
	return written, err
}

func refusing(isRefused func(backend.Listing, string) bool) *faultyStore {
	return &faultyStore{answer: func(listing backend.Listing, manifest backend.Document) error {
		if isRefused(listing, string(manifest.Text)) {
			return ranges.Status(http.StatusBadRequest)
		}
		return nil
	}}
}

func withBlobLimit(limit int) *faultyStore {
	return refusing(func(listing backend.Listing, _ string) bool { return len(listing.Blobs) > limit })
}

func TestOnlyWhatCausesARefusalIsLeftOut(t *testing.T) {
	noProfiles := refusing(func(_ backend.Listing, text string) bool { return strings.Contains(text, chunked.ProfileAnnotation) })
	for name, c := range map[string]struct {
		store *faultyStore
		want  []part
	}{
		"no limit":           {withBlobLimit(8), nil},
		"no profiles":        {noProfiles, []part{profilesPart}},
		"one blob too many":  {withBlobLimit(7), []part{originalsPart}},
		"two blobs too many": {withBlobLimit(6), []part{"old"}},
		"room for one mount": {withBlobLimit(5), []part{originalsPart, "old"}},
		"room for no mount":  {withBlobLimit(3), []part{"old", "new"}},
	} {
		t.Run(name, func(t *testing.T) {
			written, err := c.store.export(t, fullPlan(t), nil)
			require.NoError(t, err)
			require.ElementsMatch(t, c.want, slices.Collect(maps.Keys(written.leftOut)))
		})
	}
}

func TestARefusedManifestIsSentOnce(t *testing.T) {
	store, whole := withBlobLimit(1), fullPlan(t)
	whole.optional = append(whole.optional, stepListPart) // leaving it out changes nothing
	_, err := store.export(t, whole, nil)
	require.Equal(t, http.StatusBadRequest, ranges.StatusOf(err))
	require.Equal(t, []int{1, 1, 1, 1, 1, 1}, slices.Collect(maps.Values(store.manifests)))
}

func TestAFaultThatIsNoRefusalCutsNothing(t *testing.T) {
	for _, fault := range []error{ranges.Status(http.StatusBadGateway), ranges.Status(http.StatusUnauthorized), io.ErrUnexpectedEOF} {
		store := &faultyStore{answer: func(backend.Listing, backend.Document) error { return fault }}
		_, err := store.export(t, fullPlan(t), nil)
		require.ErrorIs(t, err, fault)
		require.Len(t, store.manifests, 1)
	}
}

func TestARefusedBlobCostsOnlyWhatNeedsIt(t *testing.T) {
	written, err := (&faultyStore{refusedBlob: "new pack"}).export(t, fullPlan(t), nil)
	require.NoError(t, err)
	require.Equal(t, []string{"app", "base+index+profile", "old listing", "old pack", "original", "table of old"}, blobsOf(t, written))

	store := &faultyStore{refusedBlob: "app"}
	_, err = store.export(t, fullPlan(t), nil)
	require.Equal(t, http.StatusRequestEntityTooLarge, ranges.StatusOf(err))
	require.Empty(t, store.manifests)
}

func TestABlobThatHasGoneSinceItWasServedIsSentAgain(t *testing.T) {
	written, err := new(faultyStore).export(t, fullPlan(t), func(blob digest.Digest) bool { return blob == digest.FromString("base") })
	require.NoError(t, err)
	require.Empty(t, written.leftOut)
}

func TestAConfigThatImportersWouldRefuseIsNeverSent(t *testing.T) {
	store, whole := new(faultyStore), fullPlan(t)
	whole.optional = slices.Insert(whole.optional, 1, stepListPart)
	whole.records = append(whole.records, record{part: stepListPart, key: digest.FromString("list"), inputs: [][]link{{{0, strings.Repeat("x", 1<<20)}}}})
	written, err := store.export(t, whole, nil)
	require.NoError(t, err)
	require.Len(t, written.leftOut, 1)
	require.ErrorIs(t, written.leftOut[stepListPart], backend.ErrTooLarge)
}

func TestABuildWhoseBlobHasBeenCollectedDoesNotFailTheExport(t *testing.T) {
	store := new(faultyStore)
	written, err := store.export(t, planBeside(t), nil)
	require.NoError(t, err)
	require.Equal(t, []string{"base", "ours"}, blobsOf(t, written))
	require.NotContains(t, store.puts, digest.FromString("theirs"))
}
