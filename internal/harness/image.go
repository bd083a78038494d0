package harness

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// PushImage stores tars, lowest first, as the gzip layers of repository:latest.
func (r *Registry) PushImage(repository string, settings ocispec.ImageConfig, tars ...[]byte) error {
	put := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
		return r.PutBlob(repository, mediaType, blob)
	}
	manifest, err := PutImage(put, runtime.GOARCH, settings, tars...)
	if err != nil {
		return err
	}
	return r.PutManifest(repository, "latest", manifest)
}

// PutImage passes each blob of an image to put, and returns the image's manifest.
func PutImage(put func(mediaType string, blob []byte) (ocispec.Descriptor, error), architecture string, settings ocispec.ImageConfig, tars ...[]byte) (ocispec.Manifest, error) {
	config := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: architecture}, Config: settings, RootFS: ocispec.RootFS{Type: "layers"}}
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range tars {
		desc, err := put(ocispec.MediaTypeImageLayerGzip, Gzip(layer))
		if err != nil {
			return manifest, err
		}
		manifest.Layers = append(manifest.Layers, desc)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromBytes(layer))
	}
	text, err := json.Marshal(config)
	if err == nil {
		manifest.Config, err = put(ocispec.MediaTypeImageConfig, text)
	}
	return manifest, err
}

// Gzip compresses at level 6, as Docker does.
func Gzip(data []byte) []byte {
	var compressed bytes.Buffer
	writer, _ := gzip.NewWriterLevel(&compressed, 6) // the level is valid, and writing to a buffer cannot fail
	_, _ = writer.Write(data)
	_ = writer.Close()
	return compressed.Bytes()
}

// BusyboxLayer returns the tar of a root filesystem made from Debian's busybox-static.
func BusyboxLayer() ([]byte, error) {
	path, err := exec.LookPath("busybox")
	if err != nil {
		return nil, err
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	applets, err := Output(exec.Command(path, "--list"))
	if err != nil {
		return nil, err
	}
	entries := []TarEntry{Dir("bin", 0o755), File("bin/busybox", 0o755, program)}
	for applet := range strings.FieldsSeq(applets) {
		if applet != "busybox" {
			entries = append(entries, Symlink("bin/"+applet, "busybox"))
		}
	}
	return Tar(append(entries,
		Dir("etc", 0o755), File("etc/group", 0o644, []byte("root:x:0:\n")), File("etc/passwd", 0o644, []byte("root:x:0:0::/root:/bin/sh\n")),
		Dir("root", 0o700), Dir("tmp", 0o1777))...), nil
}

// Content returns bytes that depend only on the seed, and compress to about half.
func Content(seed uint64, size int) []byte {
	data := make([]byte, size)
	random := rand.New(rand.NewPCG(seed, 0))
	var bits uint64
	for i := range data {
		if i%16 == 0 {
			bits = random.Uint64()
		}
		data[i], bits = 'a'+byte(bits&15), bits>>4
	}
	return data
}
