package integration

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestImportsPointOneWay(t *testing.T) {
	const module = "github.com/lazylayer/lazylayer/"
	mayImport := map[string][]string{
		"index":        {},
		"fetch":        {},
		"fs":           {"index", "fetch"},
		"buildkitwire": {"index", "fetch", "fs"},
		"cmd":          {"index", "fetch", "fs", "buildkitwire"},
		"harness":      {},
		"hack":         {"harness"},
		"integration":  {},
	}
	mustNotKnow := map[string][]string{
		"index": {"net/http", "go-fuse", "moby/buildkit"},
		"fetch": {"go-fuse", "moby/buildkit"},
		"fs":    {"net/http", "moby/buildkit"},
	}
	folderOf := func(path string) string {
		return strings.Split(strings.TrimPrefix(strings.TrimPrefix(path, module), "internal/"), "/")[0]
	}
	listing := must(harness.Output(exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...")))(t)
	seen := map[string]bool{}
	for line := range strings.Lines(listing) {
		paths := strings.Fields(line)
		folder := folderOf(paths[0])
		seen[folder] = true
		require.Contains(t, mayImport, folder)
		for _, imported := range paths[1:] {
			if strings.HasPrefix(imported, module) && folderOf(imported) != folder {
				require.Contains(t, mayImport[folder], folderOf(imported), "%s imports %s", paths[0], imported)
			}
			for _, foreign := range mustNotKnow[folder] {
				require.NotContains(t, imported, foreign, paths[0])
			}
		}
	}
	require.Len(t, seen, len(mayImport))
}
