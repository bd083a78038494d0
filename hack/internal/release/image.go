package main

import (
	"encoding/json"
	"errors"
	"path"
	"slices"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/containerd/containerd/v2/core/images"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// image is an OCI layout with one tag, and under it a manifest for each architecture.
type image struct {
	flavor
	version   string
	files     []harness.TarEntry
	manifests []ocispec.Descriptor
}

func (f flavor) fileName(version string) string {
	return "lazylayer-" + version + f.suffix + "-image.tar"
}

func (m *image) put(mediaType string, blob []byte) (ocispec.Descriptor, error) {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	m.files = append(m.files, harness.File(path.Join(ocispec.ImageBlobsDir, "sha256", desc.Digest.Encoded()), 0o644, blob))
	return desc, nil
}

func (m *image) add(architecture string, debian []unpacked, programs []harness.TarEntry) error {
	base, err := debianLayer(debian, m.needless)
	if err != nil {
		return err
	}
	own := append(slices.Clone(m.ownFiles), harness.Dir("usr/"+docDir, 0o755))
	for _, entry := range programs {
		entry.Name = "usr/" + entry.Name
		own = append(own, entry)
	}
	settings := m.settings
	settings.Labels = map[string]string{ocispec.AnnotationTitle: "lazylayer", ocispec.AnnotationVersion: m.version}
	manifest, err := harness.PutImage(m.put, architecture, settings, base, harness.Tar(own...))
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
	// The second annotation is the name that `docker load` and `podman load` give the image.
	tagged.Annotations = map[string]string{ocispec.AnnotationRefName: m.version + m.suffix, images.AnnotationImageName: "localhost/lazylayer:" + m.version + m.suffix}
	top, topErr := indexOf(tagged)
	marker, markerErr := json.Marshal(ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion})
	m.files = append(m.files, harness.File(ocispec.ImageLayoutFile, 0o644, marker), harness.File(ocispec.ImageIndexFile, 0o644, top))
	return harness.Tar(m.files...), errors.Join(platformsErr, putErr, topErr, markerErr)
}

func indexOf(manifests ...ocispec.Descriptor) ([]byte, error) {
	return json.Marshal(ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageIndex, Manifests: manifests})
}
