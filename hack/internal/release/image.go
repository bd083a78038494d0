package main

import (
	"encoding/json"
	"errors"
	"path"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/containerd/containerd/v2/core/images"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// The user, the paths and the entry point are those of moby/buildkit:rootless,
// so that what was written for that image works with ours.
const (
	userID     = 1000
	home       = "/home/user"
	runtimeDir = "/run/user/1000"
	stateDir   = home + "/.local/share/buildkit"
	tempDir    = home + "/.local/tmp"
)

func imageSettings(version string) ocispec.ImageConfig {
	return ocispec.ImageConfig{
		User: "1000:1000", Entrypoint: []string{"rootlesskit", "buildkitd"}, Volumes: map[string]struct{}{stateDir: {}},
		Env: []string{
			"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + home, "USER=user",
			"XDG_RUNTIME_DIR=" + runtimeDir, "TMPDIR=" + tempDir, "BUILDKIT_HOST=unix://" + runtimeDir + "/buildkit/buildkitd.sock",
		},
		Labels: map[string]string{ocispec.AnnotationTitle: "lazylayer", ocispec.AnnotationVersion: version},
	}
}

func ownLayer(programs []harness.TarEntry) []byte {
	const subordinateIDs = "user:100000:65536\n"
	entries := []harness.TarEntry{
		harness.File("etc/passwd", 0o644, []byte("root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::"+home+":/bin/sh\n")),
		harness.File("etc/group", 0o644, []byte("root:x:0:\nuser:x:1000:\n")),
		harness.File("etc/subuid", 0o644, []byte(subordinateIDs)), harness.File("etc/subgid", 0o644, []byte(subordinateIDs)),
		harness.Dir("run/user", 0o755), harness.Dir("usr/"+docDir, 0o755),
	}
	for _, dir := range []string{runtimeDir, home, home + "/.local", tempDir, path.Dir(stateDir), stateDir} {
		entry := harness.Dir(dir[1:], 0o755)
		entry.Uid, entry.Gid = userID, userID
		entries = append(entries, entry)
	}
	for _, entry := range programs {
		entry.Name = "usr/" + entry.Name
		entries = append(entries, entry)
	}
	return harness.Tar(entries...)
}

// image is an OCI layout with one tag, and under it a manifest for each architecture.
type image struct {
	version   string
	files     []harness.TarEntry
	manifests []ocispec.Descriptor
}

func (m *image) put(mediaType string, blob []byte) (ocispec.Descriptor, error) {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	m.files = append(m.files, harness.File(path.Join(ocispec.ImageBlobsDir, "sha256", desc.Digest.Encoded()), 0o644, blob))
	return desc, nil
}

func (m *image) add(architecture string, programs []harness.TarEntry) error {
	base, err := debianLayer(architecture)
	if err != nil {
		return err
	}
	manifest, err := harness.PutImage(m.put, architecture, imageSettings(m.version), base, ownLayer(programs))
	if err != nil {
		return err
	}
	text, encodeErr := json.Marshal(manifest)
	desc, err := m.put(manifest.MediaType, text)
	desc.Platform = &ocispec.Platform{OS: "linux", Architecture: architecture}
	m.manifests = append(m.manifests, desc)
	return errors.Join(encodeErr, err)
}

func (m *image) archive() ([]byte, error) {
	platforms, platformsErr := indexOf(m.manifests...)
	tagged, putErr := m.put(ocispec.MediaTypeImageIndex, platforms)
	// The second is the name that `docker load` and `podman load` give it.
	tagged.Annotations = map[string]string{ocispec.AnnotationRefName: m.version, images.AnnotationImageName: "localhost/lazylayer:" + m.version}
	top, topErr := indexOf(tagged)
	marker, markerErr := json.Marshal(ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion})
	m.files = append(m.files, harness.File(ocispec.ImageLayoutFile, 0o644, marker), harness.File(ocispec.ImageIndexFile, 0o644, top))
	return harness.Tar(m.files...), errors.Join(platformsErr, putErr, topErr, markerErr)
}

func indexOf(manifests ...ocispec.Descriptor) ([]byte, error) {
	return json.Marshal(ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex, Manifests: manifests})
}
