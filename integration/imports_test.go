package integration

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const module = "github.com/lazylayer/lazylayer/"

// tiers lists every package, lowest first. A package may import only those in tiers before its own.
// docs/architecture.md has the same order.
var tiers = [][]string{
	{"index", "internal/ranges", "internal/util/cpus", "internal/util/disk", "internal/util/growing", "internal/util/pemfiles", "internal/util/printable", "internal/util/scratch", "internal/util/sockets", "internal/util/syncmap", "internal/util/varints", "internal/util/overlayfs", "internal/compat", "internal/contentsource", "internal/steplist"},
	{"fetch", "internal/inputs", "fs/internal/acl", "fs/internal/fuseconn"},
	{"fs", "fs/writable", "internal/layer", "internal/profiles", "internal/connect", "internal/oci/manifests"},
	{"internal/storedmount"},
	{"internal/sharedcache"},
	{"internal/oci/chunked", "internal/account", "internal/mountd/protocol", "internal/history", "internal/history/relay"},
	{"internal/locations"},
	{"internal/blobs", "internal/mountd/client", "internal/mountd/server", "internal/tools/status"},
	{"internal/oci/stores"},
	{"internal/tools/images"},
	{"internal/snapshot"},
	{"internal/prefetch", "internal/tools/doctor"},
	{"internal/snapshot/proxyplugin"},
	inWire("buildkitd", "builds", "layertar", "worker/localcopy", "worker/unpack", "worker/journal", "worker/idle", "worker/toplayer"),
	inWire("bases", "compress", "report/explain", "report/timeline"),
	inWire("outputs", "worker/lazyworker"),
	inWire("cachemounts"),
	inWire("backend", "report"),
	inWire("backend/objects"),
	inWire("backend/azure"),
	inWire("backend/azblob", "backend/gha", "backend/local", "backend/registry", "backend/s3", "importer", "exporter"),
	inWire("hooks"),
	{"buildkitwire"},
	{"cmd/lazylayerd"},
}

// onlyImports restricts some packages further, to an explicit list of imports.
var onlyImports = map[string][]string{
	"fs":                              {"index", "fetch", "internal/util/overlayfs", "fs/internal/acl", "fs/internal/fuseconn"},
	"fs/writable":                     {"index", "fetch", "fs/internal/acl", "fs/internal/fuseconn"},
	"fetch":                           {"internal/ranges"},
	"internal/layer":                  {"index", "fetch", "internal/ranges"},
	"buildkitwire/internal/buildkitd": {"internal/compat", "internal/util/pemfiles"},
}

// testTiers are the tiers of the packages that run the product from outside, and so import none of its packages.
var testTiers = [][]string{
	{"internal/harness", "internal/harness/fileops", "integration", "integration/conformance", "integration/sequences"},
	{"hack/internal/measure", "hack/internal/release"},
	{"hack/internal/bench", "hack/internal/demo", "hack/internal/machines", "hack/internal/upstream"},
}

var mustNotKnow = map[string][]string{
	"index":                    {"net/http", "go-fuse", "moby/buildkit"},
	"internal/ranges":          {"go-fuse", "moby/buildkit"},
	"fetch":                    {"go-fuse", "moby/buildkit"},
	"fs":                       {"net/http", "moby/buildkit"},
	"internal/layer":           {"go-fuse", "moby/buildkit"},
	"internal/account":         {"moby/buildkit"},
	"internal/mountd/protocol": {"moby/buildkit"},
	"internal/mountd/client":   {"moby/buildkit"},
	"internal/mountd/server":   {"moby/buildkit"},
}

func inWire(names ...string) (paths []string) {
	for _, name := range names {
		paths = append(paths, "buildkitwire/internal/"+name)
	}
	return paths
}

func mayImport(name string) []string {
	if only, ok := onlyImports[name]; ok {
		return only
	}
	for _, all := range [][][]string{tiers, testTiers} {
		if i := slices.IndexFunc(all, func(tier []string) bool { return slices.Contains(tier, name) }); i >= 0 {
			return slices.Concat(all[:i]...)
		}
	}
	return nil
}

func TestImportsPointOneWay(t *testing.T) {
	listing := must(harness.Output(exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...")))(t)
	var names []string
	for line := range strings.Lines(listing) {
		paths := strings.Fields(line)
		name := strings.TrimPrefix(paths[0], module)
		names = append(names, name)
		for _, imported := range paths[1:] {
			if ours, ok := strings.CutPrefix(imported, module); ok {
				assert.True(t, slices.Contains(mayImport(name), ours), "%s imports %s", name, ours)
			}
			for _, foreign := range mustNotKnow[name] {
				assert.NotContains(t, imported, foreign, name)
			}
		}
	}
	require.ElementsMatch(t, names, slices.Concat(slices.Concat(tiers...), slices.Concat(testTiers...)), "each package needs a tier")
}

func TestTheArchitectureNamesEveryPackage(t *testing.T) {
	manual := string(must(os.ReadFile("../docs/architecture.md"))(t))
	for _, name := range slices.Concat(tiers...) {
		short := strings.TrimPrefix(strings.TrimPrefix(name, "buildkitwire/"), "internal/")
		assert.True(t, strings.Contains(manual, "`"+short+"`"), "%s is missing", name)
	}
}
