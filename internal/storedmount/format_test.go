package storedmount

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// frozen returns a cache mount in format version 1, as written by a release.
func frozen(t testing.TB) (Stored, store) {
	blobs := store{}
	paths, _ := filepath.Glob("testdata/v1/*.tar.zst")
	var table Blob
	for _, path := range paths {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		if blobs[digest.FromBytes(content)] = content; filepath.Base(path) == "table.tar.zst" {
			table = Blob{digest.FromBytes(content), int64(len(content)), digest.FromString("not needed")}
		}
	}
	mounts, err := FetchTable(t.Context(), table, blobs.source)
	require.NoError(t, err)
	require.Len(t, mounts, 1)
	return mounts[0], blobs
}

func TestVersion1StillOpens(t *testing.T) {
	require.Equal(t, digest.FromString("lazylayer cache mounts v1"), TableKey)
	require.Equal(t, digest.FromString("lazylayer cache mount blob v1 sha256:ab"), BlobKey("sha256:ab"))

	stored, blobs := frozen(t)
	require.Equal(t, Name{"//root/.cache", Start{"cache", 0o775, 12, 34}}, stored.Name)
	require.Equal(t, time.Date(2026, 12, 1, 2, 3, 4, 5, time.UTC), stored.Used)
	require.Equal(t, time.Date(2026, 12, 2, 0, 0, 0, 0, time.UTC), stored.Wanted)
	require.Equal(t, []int64{7, 300_006, 2}, []int64{int64(stored.Files), stored.Size, int64(len(stored.Packs))})
	require.Equal(t, []byte{16}, must(profiles.Decode(stored.Packs[1].Profile, 1))(t))

	root := blobs.tree(t, stored)
	require.Equal(t, []uint32{12, 34}, []uint32{root.Children[0].UID, root.Children[0].GID})
	require.EqualValues(t, 1700000001_000000002, root.Children[0].Children[0].AccessTime)
	for _, f := range root.All() { // so that any user can extract it
		f.UID, f.GID = uint32(os.Getuid()), uint32(os.Getgid())
	}
	dir := t.TempDir()
	must(Extract(t.Context(), root, dir, stored.Packs, blobs.source))(t)
	require.Equal(t, []string{
		`"" 40755 1700000000000000001 "" `,
		`"/cache" 40775 1700000000000000001 "/cache" `,
		`"/cache/big" 100644 1700000000000300001 "/cache/big" a77aedfe "note"`,
		`"/cache/empty" 100600 1700000000000000001 "/cache/empty" e3b0c442 ""`,
		`"/cache/hard" 100644 1700000000000300001 "/cache/big" a77aedfe "note"`,
		`"/cache/pipe" 10640 1700000000000000001 "/cache/pipe" `,
		`"/cache/soft" 120777 1700000000000000001 "/cache/soft" big`,
		`"/cache/\xff new" 100755 1700000000000000007 "/cache/\xff new" 16367aac ""`,
	}, describe(t, dir))
}

func FuzzListing(f *testing.F) {
	stored, blobs := frozen(f)
	text, err := openDocument(0, stored.Listing, blobs[stored.Listing.Digest], maxListingBytes)
	require.NoError(f, err)
	f.Add(text)
	f.Fuzz(func(t *testing.T, text []byte) {
		root, err := decodeListing(text, stored.Packs)
		if err != nil {
			return
		}
		for path := range root.All() {
			require.True(t, filepath.IsLocal(path) && filepath.Clean(path) == path, "%q", path)
		}
		require.Equal(t, root, must(decodeListing(encodeListing(root, stored.Packs), stored.Packs))(t))
	})
}

func TestAListingCanHoldARecordOfInputs(t *testing.T) {
	stored, blobs := frozen(t)
	asIs := func(s inputs.Source) inputs.Source { return s }
	require.Equal(t, []byte{1, 0}, stored.Inputs(blobs[stored.Listing.Digest]).Encode(asIs), "version 1 had none")

	want, blob := blobs.tree(t, stored), must(os.ReadFile("testdata/listing-with-inputs.tar.zst"))(t)
	stored.Listing.Digest = digest.FromBytes(blob)
	require.Equal(t, want, must(stored.Tree(blob))(t))
	require.Equal(t, []byte{1, 1, 5, 0}, stored.Inputs(blob).Encode(asIs))
}
