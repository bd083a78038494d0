package measure

import (
	"os/exec"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// GoSettings is the configuration of the golang image.
var GoSettings = ocispec.ImageConfig{
	Env:        []string{"PATH=/go/bin:/usr/local/go/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "GOPATH=/go", "GOTOOLCHAIN=local"},
	WorkingDir: "/go",
}

// ToolchainLayer holds this machine's Go toolchain at /usr/local/go.
func ToolchainLayer() ([]byte, error) {
	root, err := harness.Output(exec.Command("go", "env", "GOROOT"))
	if err != nil {
		return nil, err
	}
	// Debian's GOROOT is made of symlinks, and a downloaded one is read-only.
	return TarDirectory(strings.TrimSpace(root), "--dereference", "--mode=u+w,go+rX", "--transform=s,^\\.,usr/local/go,")
}

// TarDirectory archives a directory's contents, with root as their owner.
func TarDirectory(dir string, flags ...string) ([]byte, error) {
	flags = append(flags, "--create", "--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--directory", dir, ".")
	archive, err := harness.Output(exec.Command("tar", flags...))
	return []byte(archive), err
}
