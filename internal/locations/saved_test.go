package locations

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/index"
)

const (
	frozenBlob = "sha256:bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
	// frozenEntry is an entry in format version 1. Never change it.
	frozenEntry = `{"layer":{"mediaType":"application/vnd.oci.image.layer.v1.tar+zstd","digest":"` + frozenBlob + `","size":900,"annotations":{` +
		`"containerd.io/snapshot/stargz/toc.digest":"sha256:cccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccccc",` +
		`"containerd.io/uncompressed":"sha256:dddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddddd","io.github.lazylayer.tail-size":"300"}},` +
		`"kept":true,"original":{"mediaType":"application/vnd.oci.image.layer.v1.tar+gzip","digest":"sha256:eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee","size":800},` +
		`"locations":[{"repository":"registry.example/app:cache","insecure":true},{"store":{"bucket":"cache"}}]}`
)

func restored(t *testing.T, files map[string]string) (_ *Table, dir string) {
	stateDir := t.TempDir()
	dir = filepath.Join(stateDir, "sources-v1")
	require.NoError(t, os.Mkdir(dir, 0o700))
	for name, text := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	table, err := OpenTable(stateDir, NoBuilds, func(saved map[string]string) *Store { return &Store{Name: saved["bucket"], SavedAttributes: saved} })
	require.NoError(t, err)
	return table, dir
}

func TestAFrozenEntryOpens(t *testing.T) {
	table, _ := restored(t, map[string]string{strings.Replace(frozenBlob, ":", "-", 1): frozenEntry})
	require.True(t, table.Get(frozenBlob).IsDeferred)
	described, _ := table.Describe(frozenBlob)
	require.Equal(t, index.Ref{TOCDigest: digest.Digest("sha256:" + strings.Repeat("c", 64)), BlobSize: 900, TailSize: 300}, described.Index)
	require.EqualValues(t, 800, table.Get(frozenBlob).Original.Size)
	locations := table.Get(frozenBlob).LocationsFor([]string{"later"})
	require.Len(t, locations, 2)
	require.Equal(t, []any{"registry.example/app:cache", true, []string{"later"}, "cache"},
		[]any{locations[0].Repository.Name.String(), locations[0].Repository.Insecure, locations[1].Sessions, locations[1].Store.Name})
	require.Empty(t, locations[0].Sessions, "the later build has not called the registry insecure")

	written, err := json.Marshal(table.Get(frozenBlob).toSaved())
	require.NoError(t, err)
	require.JSONEq(t, frozenEntry, string(written))
}

func TestEntriesThatAreDamagedOrPrunedAreRemoved(t *testing.T) {
	table, dir := restored(t, map[string]string{fileName(frozenBlob): frozenEntry, fileName(frozenBlob) + ".new": frozenEntry, "torn": frozenEntry[:50], "empty": ""})
	remaining := func() int {
		files, err := os.ReadDir(dir)
		require.NoError(t, err)
		return len(files)
	}
	table.UnmarkAllBut(map[digest.Digest]bool{frozenBlob: true}, time.Now())
	require.Equal(t, 1, remaining())
	table.UnmarkAllBut(nil, time.Now())
	require.Zero(t, remaining())
	require.False(t, table.Get(frozenBlob).IsDeferred)
}

func TestAReadDoesNotWaitForAFileToBeWritten(t *testing.T) {
	table, dir := restored(t, map[string]string{fileName(frozenBlob): frozenEntry})
	pipe := filepath.Join(dir, fileName(frozenBlob)+".new")
	require.NoError(t, unix.Mkfifo(pipe, 0o600))
	large := &ocispec.Descriptor{ArtifactType: strings.Repeat("x", 2<<20)} // more than a pipe holds
	var update sync.WaitGroup
	update.Go(func() { table.SetOriginal(frozenBlob, large) })
	written, err := os.Open(pipe) // returns once the write has begun
	require.NoError(t, err)
	require.True(t, table.Get(frozenBlob).IsDeferred)
	require.NoError(t, written.Close())
	update.Wait()
	require.Same(t, large, table.Get(frozenBlob).Original)
}
