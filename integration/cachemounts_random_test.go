package integration

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	fileTrees     = flag.Int("file-trees", 3, "how many directories TestRandomFileOperationsAreAsOnAWarmBuilder changes")
	firstFileSeed = flag.Int("first-file-seed", 0, "the seed of the first of those directories")
)

// fileOperationBuilders says how each fresh builder gets the mount, and whether it ends by reading all of it.
// After one that does not, the next works on files that no build has read since they were stored.
var fileOperationBuilders = []struct {
	way   string
	dumps bool
}{{"", false}, {lazily, false}, {lazily, true}, {byExtraction, true}, {lazily, false}, {lazily, true}}

// fileOperationsStep writes a log to /out, because BuildKit clips long output.
func fileOperationsStep(builder int, dumps bool) string {
	const operations = 400
	var script string
	for tree := *firstFileSeed; tree < *firstFileSeed+*fileTrees; tree++ {
		seed := tree*len(fileOperationBuilders) + builder
		script += fmt.Sprintf("echo tree %d; fileops random /c/%[1]d %d %d; ", tree, seed, operations)
		if dumps {
			script += fmt.Sprintf("fileops dump /c/%d; ", tree)
		}
	}
	return "RUN --mount=type=cache,target=/c mkdir /out; (set -e; " + script + ") > /out/log 2>&1; echo exit $? >> /out/log\n" +
		"FROM scratch\nCOPY --from=build /out /\n"
}

func logOf(t *testing.T, daemon *harness.Daemon, dockerfile string, flags ...string) ([]string, harness.Build) {
	dir := t.TempDir()
	build := must(daemon.Build(dockerfile, append(flags, "--output", "type=local,dest="+dir)...))(t)
	return strings.Split(strings.TrimSpace(string(must(os.ReadFile(filepath.Join(dir, "log")))(t))), "\n"), build
}

// requireSameLog shows only the first difference, since the later ones follow from it.
func requireSameLog(t *testing.T, want, got []string, builder int) {
	t.Helper()
	var tree string
	for i := range min(len(want), len(got)) {
		if strings.HasPrefix(want[i], "tree ") {
			tree = want[i]
		}
		if want[i] != got[i] {
			before := strings.Join(want[max(0, i-10):i], "\n")
			t.Fatalf("builder %d differs in %s, after:\n%s\n\nwarm: %s\nours: %s", builder, tree, before, want[i], got[i])
		}
	}
	require.Len(t, got, len(want))
}

// requireEachOperationWorked guards against a log that matches only because it is full of errors.
func requireEachOperationWorked(t *testing.T, log []string) {
	worked := map[string]bool{}
	for _, line := range log {
		if words := strings.Fields(line); len(words) > 2 && (words[1] == "root" || words[1] == "user") {
			for _, operationOrUser := range words[:2] {
				worked[operationOrUser] = worked[operationOrUser] || words[2] == "ok"
			}
		}
	}
	require.Contains(t, worked, "user")
	for name, ok := range worked {
		require.True(t, ok, "%s never worked on the warm builder", name)
	}
}

func TestRandomFileOperationsAreAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addFileOps(t)
	from := s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			warm := start(s.T, harness.DaemonOptions{Program: harness.Buildkitd, Rootful: rootful})
			var all []string
			for i, builder := range fileOperationBuilders {
				dockerfile := from + fileOperationsStep(i, builder.dumps)
				want, _ := logOf(s.T, warm, dockerfile)
				require.Equal(s, "exit 0", want[len(want)-1], want[len(want)-2])
				flags := harness.CacheFlags(s.privilegedCache(rootful), withMounts)
				if builder.way == byExtraction {
					flags = extractingFlags(s.privilegedCache(rootful))
				}
				daemon := start(s.T, harness.DaemonOptions{Rootful: rootful})
				got, build := logOf(s.T, daemon, dockerfile, flags...)
				require.NoError(s, daemon.Stop())
				if i > 0 {
					requireRestored(s.T, build, "/c", builder.way)
				}
				requireSameLog(s.T, want, got, i)
				all = append(all, want...)
			}
			requireEachOperationWorked(s.T, all)
		})
	}
}
