package integration

import (
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// hostFiles maps paths in an image to files on the host.
type hostFiles map[string]string

var libraryPath = regexp.MustCompile(`(/\S+) \(0x`)

// addProgram adds a program, and adds its shared libraries at the paths where the program looks for them.
func (f hostFiles) addProgram(t *testing.T, place, path string) {
	f[place] = path
	libraries, _ := exec.Command("ldd", path).Output() // ldd fails on a static program
	for _, match := range libraryPath.FindAllStringSubmatch(string(libraries), -1) {
		f[filepath.Clean(match[1])] = match[1]
	}
	require.FileExists(t, must(filepath.EvalSymlinks(path))(t))
}

func (f hostFiles) addTree(t *testing.T, place, dir string) {
	dir = must(filepath.EvalSymlinks(dir))(t)
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			f[place+strings.TrimPrefix(path, dir)] = path
		}
		return err
	}))
}

func (f hostFiles) layer(t *testing.T) []byte {
	var entries []harness.TarEntry
	for _, place := range slices.Sorted(maps.Keys(f)) {
		entries = append(entries, harness.File(place[1:], 0o755, must(os.ReadFile(f[place]))(t)))
	}
	return harness.Tar(entries...)
}

func dpkgFiles(t *testing.T) hostFiles {
	files := hostFiles{}
	for _, name := range []string{"dpkg", "dpkg-deb", "dpkg-split", "dpkg-query", "tar", "start-stop-daemon"} {
		files.addProgram(t, "/usr/bin/"+name, must(exec.LookPath(name))(t))
	}
	return files
}

// goLayer returns a layer with the Go toolchain, and only the standard library sources that the given packages need.
func goLayer(t *testing.T, packages ...string) []byte {
	goCommand := func(arguments ...string) []string {
		return strings.Fields(must(harness.Output(exec.Command("go", arguments...)))(t))
	}
	const place = "/usr/local/go"
	root := goCommand("env", "GOROOT")[0]
	paths := append(goCommand("tool", "-n", "compile"), root+"/bin/go", root+"/VERSION", root+"/go.env", root+"/src/go.mod")
	paths = slices.Concat(paths, goCommand("tool", "-n", "link"), goCommand("tool", "-n", "asm"))
	const sources = `{{$d := .Dir}}{{range .GoFiles}}{{$d}}/{{.}} {{end}}{{range .SFiles}}{{$d}}/{{.}} {{end}}{{range .HFiles}}{{$d}}/{{.}} {{end}}`
	files := hostFiles{}
	for _, path := range append(paths, goCommand(append([]string{"list", "-deps", "-f", sources}, packages...)...)...) {
		files[place+strings.TrimPrefix(path, root)] = path
	}
	files.addTree(t, place+"/pkg/include", root+"/pkg/include")
	files.addTree(t, place+"/src/runtime/cgo", root+"/src/runtime/cgo") // for its headers
	return files.layer(t)
}

// nodeLayer returns a layer that has Node at its conda-forge path, and the directory that contains node and npm.
func nodeLayer(t *testing.T) (layer []byte, bin string) {
	node, files := tool(t, "node"), hostFiles{}
	files.addProgram(t, node, node)
	files.addTree(t, "/npm", filepath.Join(node, "../../lib/node_modules/npm"))
	return files.layer(t), filepath.Dir(node)
}
