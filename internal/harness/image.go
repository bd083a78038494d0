package harness

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// PushImage stores tars, lowest first, as the gzip layers of repository:latest.
func (r *Registry) PushImage(repository string, settings ocispec.ImageConfig, tars ...[]byte) (err error) {
	config := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: settings, RootFS: ocispec.RootFS{Type: "layers"}}
	manifest := ocispec.Manifest{Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range tars {
		desc, err := r.PutBlob(repository, ocispec.MediaTypeImageLayerGzip, Gzip(layer))
		if err != nil {
			return err
		}
		manifest.Layers = append(manifest.Layers, desc)
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromBytes(layer))
	}
	text, err := json.Marshal(config)
	if err != nil {
		return err
	}
	if manifest.Config, err = r.PutBlob(repository, ocispec.MediaTypeImageConfig, text); err != nil {
		return err
	}
	return r.PutManifest(repository, "latest", manifest)
}

// Gzip compresses at level 6, as Docker does.
func Gzip(data []byte) []byte {
	var compressed bytes.Buffer
	writer, _ := gzip.NewWriterLevel(&compressed, 6) // neither the level nor the buffer can fail
	_, _ = writer.Write(data)
	_ = writer.Close()
	return compressed.Bytes()
}

// TarEntry is a header, and the content if it is a regular file's.
type TarEntry struct {
	tar.Header
	Content []byte
}

var entryTime = time.Unix(1700000000, 0)

// File returns the entry of a regular file.
func File(name string, mode int64, content []byte) TarEntry {
	return TarEntry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, ModTime: entryTime}, content}
}

// Dir returns the entry of a directory.
func Dir(name string, mode int64) TarEntry {
	return TarEntry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode, ModTime: entryTime}}
}

// Symlink returns the entry of a symbolic link.
func Symlink(name, target string) TarEntry {
	return TarEntry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777, ModTime: entryTime}}
}

// Tar writes entries in order. It panics on a header that tar cannot express.
func Tar(entries ...TarEntry) []byte {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		entry.Size = int64(len(entry.Content))
		if err := writer.WriteHeader(&entry.Header); err != nil {
			panic(fmt.Errorf("tar entry %q: %w", entry.Name, err))
		}
		_, _ = writer.Write(entry.Content) // the size is right, and the buffer cannot fail
	}
	_ = writer.Close()
	return archive.Bytes()
}

// BusyboxLayer is a root filesystem made from Debian's busybox-static.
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
