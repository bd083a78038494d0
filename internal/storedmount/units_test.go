package storedmount

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
)

func TestDamageCostsOnlyTheDamagedUnits(t *testing.T) {
	const crate = "registry/src/index.example-0123456789abcdef/"
	lost := []string{"a/BAD", "example.com/m@v1.0.0/p/BAD", "example.com/m@v1.0.0/go.mod", "r.git/objects/BAD", "r.git/HEAD",
		crate + "x-1.0.0/src/BAD", crate + "x-1.0.0/.cargo-ok"}
	kept := []string{"a/good", "cache/download/m/@v/list", "example.com/m@v1.1.0/go.mod", crate + "y-1.0.0/.cargo-ok"}
	blobs := store{}
	first, _ := blobs.save(t, scan(t, directoryWith(t, 1000, slices.Concat(lost, kept)...)), Stored{})
	tree, pack := blobs.tree(t, first.Stored), first.Packs[0].Digest
	chunks := must(tree.Chunks(t.Context(), blobs.source))(t)[0]
	for path, f := range tree.Root.All() {
		if strings.HasSuffix(path, "BAD") {
			blobs[pack][chunks[f.Extents[0].Chunk].BlobOffset+500] ^= 1
		}
	}

	dir := t.TempDir()
	_, damage, err := Extract(t.Context(), tree, dir, blobs.source)
	require.NoError(t, err)
	require.Equal(t, len(lost), damage.Files)
	require.ErrorIs(t, damage.Causes[pack], index.ErrCorrupt)
	require.Equal(t, kept, regularFiles(scan(t, dir)))
	require.NoDirExists(t, dir+"/example.com/m@v1.0.0")

	merged, _ := blobs.save(t, blobs.tree(t, first.Stored), Stored{}, func(o *SaveOptions) { o.Refused = []digest.Digest{pack} })
	require.Equal(t, len(lost), merged.Damage.Files)
	require.Equal(t, kept, regularFiles(scan(t, blobs.extract(t, merged.Stored))))
}

func TestCargosOutputsGoByCompilation(t *testing.T) {
	outputs := func(hash string) []string {
		return []string{
			"debug/.fingerprint/my-crate-" + hash + "/lib-my_crate", "debug/build/my-crate-" + hash + "/out/made.rs",
			"debug/deps/libmy_crate-" + hash + ".rlib", "debug/deps/my_crate-" + hash + ".d",
		}
	}
	live, stale := append([]string{".rustc_info.json"}, outputs("0123456789abcdef")...), outputs("fedcba9876543210")
	dir, now := directoryWith(t, 1000, slices.Concat(live, stale)...), time.Now()
	for name, change := range map[string]func(*SaveOptions){
		"above the cap":   func(o *SaveOptions) { o.MayTrim, o.MaxSize = true, 8500 },
		"after some time": func(o *SaveOptions) { o.MayTrim, o.Expiry = true, now.Add(-time.Minute) },
	} {
		tree, blobs := scan(t, dir), store{}
		for path, f := range tree.Root.All() {
			if path != live[0] && path != live[1] { // cargo reads only the fingerprint of a crate that it need not build
				f.Used = now.Add(-time.Hour).Unix()
			}
		}
		saved, _ := blobs.save(t, tree, Stored{}, change)
		require.Equal(t, len(stale), saved.Trimmed+saved.Expired, name)
		require.Equal(t, live, regularFiles(blobs.tree(t, saved.Stored)), name)
	}
}

func TestNothingExpiresWhereTheToolMayNotSurviveIt(t *testing.T) {
	saved, _ := store{}.save(t, scan(t, directoryWith(t, 10, "file")), Stored{}, func(o *SaveOptions) { o.Expiry = time.Now().Add(time.Hour) })
	require.Equal(t, 1, saved.Files)
}
