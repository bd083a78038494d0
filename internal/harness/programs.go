package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// Program is a Go program that the harness builds.
type Program struct{ name, moduleDir, ImportPath string }

const raceDirectory = "race/"

// These are our own programs, and the stock programs whose versions hack/peers pins.
var (
	Lazylayerd         = Program{"lazylayerd", ".", "./cmd/lazylayerd"}
	LazylayerdWithRace = Program{raceDirectory + "lazylayerd", ".", "./cmd/lazylayerd"}
	Buildctl           = Program{"buildctl", "hack/peers/buildkit", "github.com/moby/buildkit/cmd/buildctl"}
	Buildkitd          = Program{"stock-buildkitd", "hack/peers/buildkit", "github.com/moby/buildkit/cmd/buildkitd"}
	DockerfileFrontend = Program{"dockerfile-frontend", "hack/peers/buildkit", "github.com/moby/buildkit/frontend/dockerfile/cmd/dockerfile-frontend"}
	Buildx             = Program{"buildx", "hack/peers/buildx", "github.com/docker/buildx/cmd/buildx"}
	OldBuildkitd       = Program{"stock-buildkitd-0.27", "hack/peers/buildkit-0.27", "github.com/moby/buildkit/cmd/buildkitd"}
)

// These are the programs that the released images carry, whose versions hack/runtime pins.
var (
	Runc        = Program{"runc", "hack/runtime", "github.com/opencontainers/runc"}
	Rootlesskit = Program{"rootlesskit", "hack/runtime", "github.com/rootless-containers/rootlesskit/v3/cmd/rootlesskit"}
)

// FileOps is a static program that tests run in build steps.
var FileOps = Program{"fileops", ".", "./internal/harness/fileops"}

// PrebuiltLazylayerd returns a Program for an existing binary at an absolute path, such as an earlier release.
func PrebuiltLazylayerd(path string) Program {
	return Program{name: path, ImportPath: Lazylayerd.ImportPath}
}

// binaryVariable names a lazylayerd to test in place of this checkout's. It shows that a new test fails without its fix.
const binaryVariable = "LAZYLAYER_TEST_BINARY"

// Path builds the program, at most once per process, and returns the path of the binary.
func (h *Host) Path(p Program) (string, error) {
	if other := os.Getenv(binaryVariable); other != "" && p == Lazylayerd {
		return other, nil
	}
	if filepath.IsAbs(p.name) {
		return p.name, nil
	}
	path := filepath.Join(h.WorkDir, "bin", p.name)
	once, _ := h.programs.LoadOrStore(p, sync.OnceValue(func() error {
		if err := makeOwnDirectory(filepath.Dir(path)); err != nil {
			return err
		}
		if _, err := Output(p.Go(h.Checkout, "build", "-o", path, p.ImportPath)); err != nil {
			return err
		}
		return os.Chmod(path, 0o755)
	}))
	return path, once.(func() error)()
}

// Tool returns the path of a program that hack/setup.sh has installed from conda-forge.
// The conda directory is not on the PATH, because it contains another runc.
func (h *Host) Tool(name string) (string, error) {
	path := filepath.Join(h.WorkDir, "conda/bin", name)
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("%s is not installed: hack/test and hack/bench install what they need, if micromamba is on the PATH", name)
	}
	return path, nil
}

// NodeTool returns the path of a script that hack/setup.sh has installed from hack/tools/npm.
// Run the script with Tool("node").
func (h *Host) NodeTool(name string) (string, error) {
	path := filepath.Join(h.WorkDir, "npm/node_modules/.bin", name)
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("%s is not installed: hack/test installs it, if micromamba is on the PATH", name)
	}
	return path, nil
}

// DaemonlessScript returns the text of BuildKit's own buildctl-daemonless.sh.
func DaemonlessScript(checkout string) ([]byte, error) {
	dir, err := Output(Buildctl.Go(checkout, "list", "-m", "-f", "{{.Dir}}", "github.com/moby/buildkit"))
	if err != nil {
		return nil, err
	}
	return os.ReadFile(filepath.Join(strings.TrimSpace(dir), "examples/buildctl-daemonless/buildctl-daemonless.sh"))
}

// Go returns a go command that runs in the program's module.
func (p Program) Go(checkout string, arguments ...string) *exec.Cmd {
	command := exec.Command("go", arguments...)
	command.Dir = filepath.Join(checkout, p.moduleDir)
	command.Env = append(os.Environ(), "CGO_ENABLED=0")
	if strings.HasPrefix(p.name, raceDirectory) {
		command.Env = append(command.Env, "CGO_ENABLED=1", "GOFLAGS=-race "+os.Getenv("GOFLAGS"))
	}
	return command
}
