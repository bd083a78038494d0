package measure

// This file has the builds that push an image to the same repository each time, as a pipeline does.

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/gzip"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// ship builds and pushes a workload, and checks the layers that the repository's previous image did not have.
func (l *Lab) ship(daemon *harness.Daemon, c Contender, w Workload, flags []string) (harness.Build, error) {
	images := repository(c, w) + "image"
	previous, _ := l.Registry.Manifest(images, "latest") // a first build has none
	output, checkConfig := push(l.Registry, l.Address, images)
	build, line, err := l.build(daemon, w, slices.Concat(flags, []string{"--output", output}))
	if err == nil {
		err = checkConfig(line)
	}
	if err == nil {
		err = l.checkNewLayers(images, previous, line)
	}
	return build, err
}

// checkNewLayers requires that all layers are gzip, that the new ones match their diff IDs, and that one has the line.
func (l *Lab) checkNewLayers(images string, previous harness.Manifest, line string) error {
	manifest, err := l.Registry.Manifest(images, "latest")
	if err != nil {
		return err
	}
	var config ocispec.Image
	text, err := l.Registry.Blob(images, manifest.Config)
	if err := errors.Join(err, json.Unmarshal(text, &config)); err != nil {
		return err
	}
	verdict := errors.New("no new layer of the image has this build's line")
	for i, layer := range manifest.Layers {
		if slices.ContainsFunc(previous.Layers, func(old ocispec.Descriptor) bool { return old.Digest == layer.Digest }) {
			continue
		}
		archive, err := l.gunzip(images, layer)
		if err != nil || digest.FromBytes(archive) != config.RootFS.DiffIDs[i] {
			return errors.Join(fmt.Errorf("layer %d is not the gzip of its diff ID", i), err)
		}
		if bytes.Contains(archive, []byte(line)) {
			verdict = nil
		}
	}
	return verdict
}

func (l *Lab) gunzip(repository string, layer ocispec.Descriptor) ([]byte, error) {
	blob, err := l.Registry.Blob(repository, layer)
	if err != nil {
		return nil, err
	}
	archive, err := gzip.NewReader(bytes.NewReader(blob))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(archive)
}
