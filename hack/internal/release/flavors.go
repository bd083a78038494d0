package main

import (
	_ "embed"
	"path"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// flavor is one of the two images, rootful or rootless. Each has the same user, paths and settings as BuildKit's own
// image of that kind, so that configuration written for BuildKit's image works with ours.
type flavor struct {
	// name is the suffix of the image's tags in a registry. suffix follows the version in the image's archive.
	name, suffix string
	settings     ocispec.ImageConfig
	ownFiles     []harness.TarEntry
	// needless lists the packages that only the other flavor needs.
	needless []string
	// runtime lists the programs that start the daemon and its steps.
	runtime []harness.Program
}

var flavors = []flavor{rootful(), rootless()}

const searchPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

//go:embed entrypoint.sh
var entrypoint []byte

// rootful returns the flavor that buildx's container and Kubernetes drivers expect. They mount the state and the
// config at root's paths.
func rootful() flavor {
	const stateDir, script = "/var/lib/buildkit", "/usr/bin/buildkitd-entrypoint"
	return flavor{
		name: "rootful", suffix: "-rootful", needless: []string{"fuse-overlayfs", "uidmap"}, runtime: []harness.Program{harness.Runc},
		settings: ocispec.ImageConfig{Entrypoint: []string{script}, Volumes: map[string]struct{}{stateDir: {}}, Env: []string{searchPath, "BUILDKIT_SETUP_CGROUPV2_ROOT=1"}},
		ownFiles: []harness.TarEntry{
			harness.File("etc/passwd", 0o644, []byte("root:x:0:0::/root:/bin/sh\n")), harness.File("etc/group", 0o644, []byte("root:x:0:\n")),
			harness.File(script[1:], 0o755, entrypoint), harness.Dir(stateDir[1:], 0o711),
		},
	}
}

func rootless() flavor {
	const (
		userID         = 1000
		home           = "/home/user"
		runtimeDir     = "/run/user/1000"
		stateDir       = home + "/.local/share/buildkit"
		tempDir        = home + "/.local/tmp"
		subordinateIDs = "user:100000:65536\n"
	)
	files := []harness.TarEntry{
		harness.File("etc/passwd", 0o644, []byte("root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::"+home+":/bin/sh\n")),
		harness.File("etc/group", 0o644, []byte("root:x:0:\nuser:x:1000:\n")),
		harness.File("etc/subuid", 0o644, []byte(subordinateIDs)), harness.File("etc/subgid", 0o644, []byte(subordinateIDs)),
		harness.Dir("run/user", 0o755),
	}
	for _, dir := range []string{runtimeDir, home, home + "/.local", tempDir, path.Dir(stateDir), stateDir} {
		entry := harness.Dir(dir[1:], 0o755)
		entry.Uid, entry.Gid = userID, userID
		files = append(files, entry)
	}
	runtime := []harness.Program{harness.Runc, harness.Rootlesskit}
	return flavor{name: "rootless", needless: []string{"util-linux"}, runtime: runtime, ownFiles: files, settings: ocispec.ImageConfig{
		User: "1000:1000", Entrypoint: []string{"rootlesskit", "buildkitd"}, Volumes: map[string]struct{}{stateDir: {}},
		Env: []string{searchPath, "HOME=" + home, "USER=user", "XDG_RUNTIME_DIR=" + runtimeDir, "TMPDIR=" + tempDir, "BUILDKIT_HOST=unix://" + runtimeDir + "/buildkit/buildkitd.sock"},
	}}
}
