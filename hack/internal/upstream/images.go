package main

import (
	"errors"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// busyboxStandIns are images that the tests copy from Docker Hub unless their mirror has them. The mirror gets
// busybox under each of these names. A test that needs more than busybox fails on both daemons.
var busyboxStandIns = []string{
	"library/busybox:latest", "library/busybox:stable-musl", "library/busybox_amd64:latest", "library/alpine:latest",
	"amd64/debian:bullseye-20230109-slim", "cpuguy83/buildkit-foreign:latest", "tonistiigi/hellofs:latest",
}

const emptyStandIn = "tonistiigi/test:nolayers"

// storeStandIns fills the tests' mirror, and returns the digests of the images' configs.
func storeStandIns(mirrorDir string) (configs []digest.Digest, err error) {
	// Create the mount points, as the real images do. Otherwise a step's diff would contain them.
	layer, err := busyboxWith(
		harness.Dir("dev", 0o755), harness.Dir("proc", 0o755), harness.Dir("sys", 0o755), harness.Dir("home", 0o755),
		harness.Dir("usr", 0o755), harness.Dir("usr/bin", 0o755), harness.Symlink("usr/bin/env", "../../bin/env"),
		harness.Dir("usr/sbin", 0o755), harness.Dir("var", 0o755),
		harness.File("etc/group", 0o644, []byte(groups)), harness.File("etc/passwd", 0o644, []byte(users)))
	if err != nil {
		return nil, err
	}
	registry, err := harness.StartRegistry(filepath.Join(mirrorDir, "data"))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, registry.Stop()) }()
	for _, name := range append(busyboxStandIns, emptyStandIn) {
		layers := [][]byte{layer}
		if name == emptyStandIn {
			layers = nil
		}
		repository, tag, _ := strings.Cut(name, ":")
		put := func(mediaType string, blob []byte) (ocispec.Descriptor, error) {
			return registry.PutBlob(repository, mediaType, blob)
		}
		manifest, err := harness.PutImage(put, runtime.GOARCH, settings, layers...)
		if err == nil {
			err = registry.PutManifest(repository, tag, manifest)
		}
		if err != nil {
			return nil, err
		}
		configs = append(configs, manifest.Config.Digest)
	}
	return configs, nil
}

// busyboxWith returns busybox and the extra entries in a single tar, because the tests count an image's layers. An
// extra entry replaces a busybox entry of the same name.
func busyboxWith(more ...harness.TarEntry) ([]byte, error) {
	busybox, err := harness.BusyboxLayer()
	if err != nil {
		return nil, err
	}
	entries, err := harness.Untar(busybox)
	if err != nil {
		return nil, err
	}
	entries = slices.DeleteFunc(entries, func(own harness.TarEntry) bool {
		return slices.ContainsFunc(more, func(entry harness.TarEntry) bool { return entry.Name == own.Name })
	})
	return harness.Tar(append(entries, more...)...), nil
}

var settings = ocispec.ImageConfig{Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, Cmd: []string{"sh"}}

// The accounts that the tests run steps as.
const (
	users  = "root:x:0:0:root:/root:/bin/sh\ndaemon:x:1:1:daemon:/usr/sbin:/bin/false\nbin:x:2:2:bin:/bin:/bin/false\nmail:x:8:8:mail:/var/spool/mail:/bin/false\nnobody:x:65534:65534:nobody:/home:/bin/false\n"
	groups = "root:x:0:\ndaemon:x:1:\nbin:x:2:\nmail:x:8:\nwheel:x:10:root\nnobody:x:65534:\n"
)
