package main

import (
	"bytes"
	"debug/buildinfo"
	"debug/elf"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/mod/semver"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// pinnedByBuildKit returns the version of a program in the Dockerfile of the BuildKit that we link.
func pinnedByBuildKit(t *testing.T, name string) string {
	dir, err := harness.Output(harness.Lazylayerd.Go(".", "list", "-m", "-f", "{{.Dir}}", "github.com/moby/buildkit"))
	require.NoError(t, err)
	dockerfile, err := os.ReadFile(strings.TrimSpace(dir) + "/Dockerfile")
	require.NoError(t, err)
	match := regexp.MustCompile(`(?m)^ARG ` + strings.ToUpper(name) + `_VERSION=(v\d\S+)$`).FindSubmatch(dockerfile)
	require.NotNil(t, match, name)
	return string(match[1])
}

func TestEachImagesRuntimeIsNoOlderThanBuildKits(t *testing.T) {
	t.Chdir("../../..")
	machines := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}
	wanted := map[string][]string{"rootful": {"runc"}, "rootless": {"runc", "rootlesskit"}}
	for _, architecture := range knownArchitectures {
		debs, err := downloadPackages(architecture)
		require.NoError(t, err)
		debian, err := debs.unpack()
		require.NoError(t, err)
		runtime, err := buildRuntime(architecture, debian)
		require.NoError(t, err)
		for _, f := range flavors {
			base, err := debianLayer(debian, f.needless)
			require.NoError(t, err)
			files, err := harness.Untar(base)
			require.NoError(t, err)
			files = append(files, f.filesOf(runtime)...)
			named := func(name string) []harness.TarEntry {
				return slices.DeleteFunc(slices.Clone(files), func(file harness.TarEntry) bool { return path.Base(file.Name) != name })
			}
			require.NotEmpty(t, wanted[f.name])
			for _, name := range wanted[f.name] {
				require.Len(t, named(name), 1, "%s in the %s image for %s", name, f.name, architecture)
				binary := bytes.NewReader(named(name)[0].Content)
				info, err := buildinfo.Read(binary)
				require.NoError(t, err)
				require.GreaterOrEqual(t, semver.Compare(info.Main.Version, pinnedByBuildKit(t, name)), 0, "%s is %s", name, info.Main.Version)
				program, err := elf.NewFile(binary)
				require.NoError(t, err)
				require.Equal(t, machines[architecture], program.Machine)
				libraries, err := program.ImportedLibraries()
				require.NoError(t, err)
				require.Equal(t, name == "runc", slices.Contains(libraries, "libseccomp.so.2"), "steps need BuildKit's seccomp profile")
				for _, library := range libraries {
					require.NotEmpty(t, named(library), "%s needs %s", name, library)
				}
			}
		}
	}
}
