package storedmount

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fs/writable"
	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

// frozen returns a cache mount as a release wrote it, by the version of its listing.
func frozen(t testing.TB, version string) (Stored, store) {
	blobs := store{}
	paths, _ := filepath.Glob("testdata/" + version + "/*.tar.zst")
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

func extractAsThisUser(t *testing.T, tree *Tree, blobs store) (dir string) {
	for _, f := range tree.Root.All() {
		f.UID, f.GID = uint32(os.Getuid()), uint32(os.Getgid())
	}
	dir = t.TempDir()
	_, _, err := Extract(t.Context(), tree, dir, blobs.source)
	require.NoError(t, err)
	return dir
}

func TestVersion1StillOpens(t *testing.T) {
	require.Equal(t, digest.FromString("lazylayer cache mounts v1"), TableKey)
	require.Equal(t, digest.FromString("lazylayer cache mount blob v1 sha256:ab"), BlobKey("sha256:ab"))

	stored, blobs := frozen(t, "v1")
	require.Equal(t, Name{"//root/.cache", Start{"cache", 0o775, 12, 34}}, stored.Name)
	require.Equal(t, time.Date(2026, 12, 1, 2, 3, 4, 5, time.UTC), stored.Used)
	require.Equal(t, time.Date(2026, 12, 2, 0, 0, 0, 0, time.UTC), stored.Wanted)
	require.Equal(t, []int64{7, 300_006, 2}, []int64{int64(stored.Files), stored.Size, int64(len(stored.Packs))})
	require.Equal(t, []byte{16}, must(profiles.Decode(stored.Packs[1].Profile, 1))(t))

	tree := blobs.tree(t, stored)
	root := tree.Root
	require.Equal(t, []uint32{12, 34}, []uint32{root.Children[0].UID, root.Children[0].GID})
	require.Equal(t, writable.Time{Seconds: 1700000001, Nanos: 2}, root.Children[0].Children[0].Accessed)
	dir := extractAsThisUser(t, tree, blobs)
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

func TestVersion2StillOpens(t *testing.T) {
	stored, blobs := frozen(t, "v2")
	require.Equal(t, []int64{6, 300_006, 2, MinPackSize}, []int64{int64(stored.Files), stored.Size, int64(len(stored.Packs)), stored.PackSize})
	tree := blobs.tree(t, stored)
	big := tree.Root.Children[0]
	require.Equal(t, []int64{4711, 2, 12, 34, 1700000003}, []int64{int64(big.Number), int64(big.Links), int64(big.UID), int64(big.GID), big.Used})
	require.Equal(t, []writable.Time{{Seconds: 1700000001, Nanos: 2}, {Seconds: 1700000002, Nanos: 3}}, []writable.Time{big.Accessed, big.Changed})
	require.Len(t, big.Extents, 4, "a few bytes have been replaced")
	sparse := tree.Root.Children[4]
	require.Equal(t, []int64{10413792000, 2 << 20, 6}, []int64{sparse.Modified.Seconds, sparse.Size, SizeOf(sparse.Inode)})
	sparse.Modified = big.Modified // not every disk can hold the year 2300
	require.Equal(t, []string{
		`"" 40755 1700000000000000001 "" `,
		`"/big" 100644 1700000000000000001 "/big" de3b0d2b "note"`,
		`"/hard" 100644 1700000000000000001 "/big" de3b0d2b "note"`,
		`"/socket" 140700 1700000000000000001 "/socket" `,
		`"/soft" 120777 1700000000000000001 "/soft" big`,
		`"/sparse" 100600 1700000000000000001 "/sparse" 6ce504a3 ""`,
		`"/\xff pipe" 10640 1700000000000000001 "/\xff pipe" `,
	}, describe(t, extractAsThisUser(t, tree, blobs)))
}

func FuzzListing(f *testing.F) {
	var stored Stored
	for _, version := range []string{"v1", "v2"} {
		var blobs store
		stored, blobs = frozen(f, version)
		text, err := openDocument(0, stored.Listing, blobs[stored.Listing.Digest], maxListingBytes)
		require.NoError(f, err)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		tree, err := stored.decode(text, false)
		if err != nil {
			return
		}
		for path := range tree.Root.All() {
			require.True(t, filepath.IsLocal(path) && filepath.Clean(path) == path, "%q", path)
		}
		text = Encode(tree.Root)
		require.Equal(t, text, Encode(must(stored.decode(text, false))(t).Root))
	})
}

func TestAListingCanHoldARecordOfInputs(t *testing.T) {
	stored, blobs := frozen(t, "v1")
	require.Equal(t, new(inputs.Record), stored.Inputs(blobs[stored.Listing.Digest]), "version 1 had none")

	want, blob := blobs.tree(t, stored), must(os.ReadFile("testdata/listing-with-inputs.tar.zst"))(t)
	stored.Listing.Digest = digest.FromBytes(blob)
	require.Equal(t, regularFiles(want), regularFiles(must(stored.Tree(blob))(t)))
	require.Equal(t, inputs.Decode([]byte{1, 1, 5, 0}), stored.Inputs(blob))
	require.NotZero(t, *stored.Inputs(blob))
}
