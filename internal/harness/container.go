package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	runtimespec "github.com/opencontainers/runtime-spec/specs-go"
)

// unpackAndRun extracts an image's layers and runs the image with runc.
// It handles only simple whiteouts, because BuildKit writes no other kind.
const unpackAndRun = `cd "$0" && mkdir rootfs && for layer in layer-*; do
	tar --extract --numeric-owner --file "$layer" --directory rootfs
	find rootfs -name '.wh.*' | while read -r marker; do rm -rf "$marker" "${marker%/*}/${marker##*/.wh.}"; done
done && exec runc --root "$0/runc" --rootless=true run image`

// RunImage pulls repository:latest, runs a command in the image and returns the command's output.
// It runs rootless and uses only tar and runc.
func (h *Host) RunImage(registry *Registry, repository string, command ...string) (output string, err error) {
	dir, err := h.TempDir()
	if err != nil {
		return "", err
	}
	defer func() { err = errors.Join(err, h.RemoveAll(dir)) }()
	manifest, err := registry.Manifest(repository, "latest")
	if err != nil {
		return "", err
	}
	for i, layer := range manifest.Layers {
		blob, err := registry.Blob(repository, layer)
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, fmt.Sprintf("layer-%03d", i)), blob, 0o644)
		}
		if err != nil {
			return "", err
		}
	}
	var image ocispec.Image
	text, err := registry.Blob(repository, manifest.Config)
	if err == nil {
		err = json.Unmarshal(text, &image)
	}
	if err != nil {
		return "", err
	}
	text, err = json.Marshal(runtimespec.Spec{
		Version: runtimespec.Version,
		Root:    &runtimespec.Root{Path: "rootfs"},
		Process: &runtimespec.Process{Args: command, Env: image.Config.Env, Cwd: "/"},
		Mounts:  []runtimespec.Mount{{Destination: "/proc", Type: "proc", Source: "proc"}, {Destination: "/dev", Type: "tmpfs", Source: "tmpfs"}},
		Linux:   &runtimespec.Linux{Namespaces: []runtimespec.LinuxNamespace{{Type: runtimespec.MountNamespace}, {Type: runtimespec.PIDNamespace}}},
	})
	if err := errors.Join(err, os.WriteFile(filepath.Join(dir, "config.json"), text, 0o644)); err != nil {
		return "", err
	}
	return Output(h.Command("rootlesskit", "sh", "-ec", unpackAndRun, dir))
}

// Blob fetches and verifies a blob.
func (r *Registry) Blob(repository string, desc ocispec.Descriptor) ([]byte, error) {
	blob, _, err := r.request(http.MethodGet, "/v2/"+repository+"/blobs/"+desc.Digest.String(), "", nil)
	if err == nil && desc.Digest.Algorithm().FromBytes(blob) != desc.Digest {
		err = fmt.Errorf("blob %s does not match its digest", desc.Digest)
	}
	return blob, err
}
