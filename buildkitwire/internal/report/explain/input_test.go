package explain

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

func TestOnlySelectedFilesInsideTheContextAreListed(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	for _, name := range []string{root + "/go.mod", root + "/go.sum", root + "/src/a.go", root + "/src/a_test.go", root + "/[x]/b.go", outside + "/secret"} {
		require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
		require.NoError(t, os.WriteFile(name, nil, 0o644))
	}
	require.NoError(t, os.Symlink("/src", root+"/link"))
	require.NoError(t, os.Symlink(outside, root+"/escape"))
	for _, c := range []struct {
		selector compat.Selector
		want     string
	}{
		{compat.Selector{Path: "/go.*", HasWildcard: true}, "/go.mod /go.sum"},
		{compat.Selector{Path: "/[x]"}, "/[x] /[x]/b.go"},
		{compat.Selector{Path: "/*/b.go", HasWildcard: true}, "/[x]/b.go"},
		{compat.Selector{Path: "/src", Exclude: []string{"*_test.go"}}, "/src /src/a.go"},
		{compat.Selector{Path: "/", Include: []string{"**/a.go"}}, "/src/a.go"},
		{compat.Selector{Path: "/link"}, "/link"},
		{compat.Selector{Path: "/link", FollowsLink: true}, "/src /src/a.go /src/a_test.go"},
		{compat.Selector{Path: "/escape", FollowsLink: true}, ""},
		{compat.Selector{Path: "/e*/*", HasWildcard: true}, ""},
	} {
		var names []string
		require.NoError(t, walkSelected(root, c.selector, func(name string, _ fs.FileInfo) error {
			names = append(names, name)
			return nil
		}))
		require.Equal(t, c.want, strings.Join(names, " "), "%+v", c.selector)
	}
}
