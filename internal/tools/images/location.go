// Package images converts, opens and examines what the command line names: a layer file, or an image or a BuildKit
// cache in a registry or an OCI layout (oci:DIR[:TAG]). The text that a pipeline gives to BuildKit, such as
// type=registry,ref=..., works too. Credentials come from the Docker configuration and its helpers.
//
// A layer file is trusted as a whole, because there is no manifest to verify its index against. A layer without an
// index is downloaded into $TMPDIR.
package images

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/stores"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// isFile reports whether location is a layer file rather than a registry reference. Anything that looks like a path
// counts as a file even if it is missing, so that a typo is not sent to a registry.
func isFile(location string) bool {
	if strings.HasPrefix(location, stores.LayoutPrefix) {
		return false
	}
	if _, err := os.Lstat(location); err == nil {
		return true
	}
	hasExtension := slices.Contains([]string{".tar", ".gz", ".tgz", ".zst", ".zstd"}, strings.ToLower(filepath.Ext(location)))
	isPath := strings.HasPrefix(location, "/") || strings.HasPrefix(location, ".")
	return isPath || hasExtension && !strings.Contains(location, ":")
}

// PathOf returns the file or the directory that a location is read from, or "" for a registry.
func PathOf(location string) string {
	location, _ = fromPipelineText(location) // opening it reports the error
	if isFile(location) {
		return location
	}
	if layout, err := stores.NewLayout(location); err == nil && strings.HasPrefix(location, stores.LayoutPrefix) {
		return layout.Dir()
	}
	return ""
}

func openStore(location string) (stores.Store, error) {
	if strings.HasPrefix(location, stores.LayoutPrefix) {
		return stores.NewLayout(location)
	}
	name, err := reference.ParseDockerRef(location)
	if err != nil {
		return nil, fmt.Errorf("%q is neither a file nor a registry reference: %w", location, err)
	}
	return stores.NewRepository(stores.Hosts(nil), name), nil
}

func openLayerFile(path string) (*os.File, int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil && info.IsDir() {
		err = fmt.Errorf("%s is a directory, not a layer; if it is an OCI layout, write oci:%[1]s", path)
	} else if err == nil && info.Size() == 0 { // more likely a failed download than an empty layer
		err = fmt.Errorf("%s: %w", path, errNoLayer)
	}
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	return file, info.Size(), nil
}

// layer is one layer of a location. A layer file has neither a digest nor a diff ID.
type layer struct {
	stores.Layer
	number int // starts at 1
	name   string
	source fetch.Source
	// index has no digest if the layer announces none.
	index       index.Ref
	compression string
}

// contents is what a location holds.
type contents struct {
	// name is the location for messages. Unlike the text from a pipeline, it holds no secret.
	name   string
	layers []layer
	// builds is empty unless the location is a cache.
	builds []sharedcache.Build
}

// list returns a location's contents. If platform is empty, it includes every image of an image index.
func list(ctx context.Context, location, platform string) (found contents, err error) {
	if found.name, err = fromPipelineText(location); err != nil {
		return found, err
	} else if isFile(found.name) {
		only, err := describeFile(found.name)
		found.layers = []layer{only}
		return found, err
	}
	var wanted *ocispec.Platform
	if platform != "" {
		parsed, err := platforms.Parse(platform)
		if err != nil {
			return found, err
		}
		wanted = &parsed
	}
	store, err := openStore(found.name)
	if err != nil {
		return found, err
	}
	var listed []stores.Layer
	listed, found.builds, err = stores.LayersAndBuilds(ctx, store, wanted)
	for i, l := range listed {
		ref, _ := chunked.RefOf(l.Descriptor)
		found.layers = append(found.layers, layer{
			Layer: l, number: i + 1, name: l.Digest.String(), source: store.Source(l.Descriptor), index: ref,
			compression: compressionOfType(l.MediaType),
		})
	}
	return found, err
}

var compressionNames = map[compression.Compression]string{
	compression.Uncompressed: "tar", compression.Gzip: "gzip", compression.Zstd: "zstd",
}

func compressionOfType(mediaType string) string {
	for _, name := range []string{"gzip", "zstd"} {
		if strings.Contains(mediaType, name) {
			return name
		}
	}
	return "tar"
}

func describeFile(path string) (layer, error) {
	file, size, err := openLayerFile(path)
	if err != nil {
		return layer{}, err
	}
	defer file.Close()
	l := layer{number: 1, name: path, source: stores.FileSource(path)}
	l.Size, l.Parent = size, -1
	magic := make([]byte, 10)
	_, _ = file.ReadAt(magic, 0) // a failure shows again below
	l.compression = compressionNames[compression.DetectCompression(magic)]
	l.index, err = index.DescribeAny(file, size)
	if errors.Is(err, index.ErrUnsupported) {
		l.index, err = index.Ref{}, checkIsTar(io.NewSectionReader(file, 0, size))
	}
	if err != nil {
		return l, fmt.Errorf("%s: %w", path, err)
	}
	return l, nil
}

// readWhole verifies the blob, if it has a digest, and counts it as progress.
func (l layer) readWhole(ctx context.Context, progress *Progress, use func(blob io.Reader) error) error {
	body, err := l.source.ReadRange(ctx, 0, l.Size)
	if err != nil {
		return fmt.Errorf("layer %s: %w", l.name, err)
	}
	defer body.Close()
	blob := progress.watch(ctx, body)
	if l.Digest != "" {
		blob = stores.Verified(blob, l.Descriptor)
	}
	return use(blob)
}
