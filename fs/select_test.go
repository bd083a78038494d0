package fs_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestSelectGivesTheLinksOnTheWayAndAllThatIsBelow(t *testing.T) {
	marked := harness.File("app/marked", 0o644, nil)
	marked.PAXRecords = map[string]string{"SCHILY.xattr.user.a": "b"}
	tree, err := fs.Merge([]*fs.Layer{
		layerOf(t, harness.Tar(harness.Dir("app", 0o755), harness.File("app/gone", 0o644, nil), harness.File("app/old", 0o644, []byte("old")), marked)),
		layerOf(t, harness.Tar(harness.Dir("app", 0o755), harness.File("app/.wh.gone", 0o644, nil), harness.File("app/new", 0o644, []byte("new")),
			harness.Symlink("first", "../second"), harness.Symlink("second", "/app"), harness.Symlink("loop", "loop"))),
	})
	require.NoError(t, err)
	names := func(name string, follow bool) (names []string) {
		files, err := tree.Select(name, follow)
		require.NoError(t, err)
		for _, file := range files {
			names = append(names, file.Name)
		}
		return names
	}
	require.Equal(t, []string{"/first", "/second", "/app", "/app/marked", "/app/new", "/app/old"}, names("first", true))
	require.Equal(t, []string{"/first"}, names("first", false))
	require.Equal(t, []string{"/first", "/second", "/app/old"}, names("first/old", false))
	require.Equal(t, []string{"/second"}, names("second/gone", true))
	require.Empty(t, names("app/old/below", true))
	require.Less(t, len(names("loop", true)), 300)

	files, err := tree.Select("app", true)
	require.NoError(t, err)
	require.False(t, files[1].IsPlain, "it has an extended attribute")
	files = files[2:]
	fs.FetchAll(files)
	for _, file := range files {
		var content strings.Builder
		require.True(t, file.IsPlain)
		require.NoError(t, file.CopyTo(&content, make([]byte, 2)))
		require.Equal(t, file.Name, "/app/"+content.String())
	}
}

func TestMatchLooksOnlyWhereAPatternCanMatch(t *testing.T) {
	var entries []harness.TarEntry
	for _, name := range []string{"app", "app/a1", "app/a1/deep", "app/a2", "app/b", "other"} {
		entries = append(entries, harness.Dir(name, 0o755), harness.File(name+"/x.json", 0o644, nil))
	}
	entries = append(entries, harness.Symlink("via", "app"), harness.Symlink("app/a3", "b"))
	tree, err := fs.Merge([]*fs.Layer{layerOf(t, harness.Tar(entries...))})
	require.NoError(t, err)
	found, err := tree.Match("/via/a*/*.json")
	require.NoError(t, err)
	require.Equal(t, []string{"/app/a1/x.json", "/app/a2/x.json"}, found.Names)
	require.Equal(t, []string{"/app/a1/deep", "/app/b"}, found.Skipped)
	var passed []string
	for _, file := range found.Passed {
		passed = append(passed, file.Name)
	}
	require.Equal(t, []string{"/", "/via", "/app", "/app/a1", "/app/a2"}, passed)

	found, err = tree.Match("/missing/*")
	require.NoError(t, err)
	require.Empty(t, found.Names)
	_, err = tree.Match("/app/[")
	require.Error(t, err)
}
