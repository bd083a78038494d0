// Package compress makes the blobs of layers while a build runs: zstd:chunked for caches and images, and gzip for images.
//
// Deciding whether to convert a layer must never read it: that would download every lazy layer.
package compress

import (
	"context"
	"fmt"
	"maps"
	"strconv"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
)

// Name is the value of the compression attribute that selects this type.
const Name = "zstd:chunked"

// ParseAttributes parses the attributes of an exporter that asks for zstd:chunked. Pass the result to
// [Converter.ForCache] or [Converter.ForImage].
func ParseAttributes(attrs map[string]string) (compression.Config, error) {
	if force, err := strconv.ParseBool(attrs["force-compression"]); err == nil && !force {
		return compression.Config{}, fmt.Errorf("compression=%s cannot be combined with force-compression=false: "+
			"a layer that keeps its compression has no index", Name)
	}
	attrs = maps.Clone(attrs)
	attrs["compression"] = compression.Zstd.String()
	config, err := compression.ParseAttributes(attrs)
	config.Force = true
	return config, err
}

// compressionType behaves like BuildKit's zstd type, except that it writes zstd:chunked.
type compressionType struct {
	compression.Type
	target *Target
}

func (compressionType) String() string { return Name }

// NeedsConversion must not read the blob: that would download every lazy layer.
func (compressionType) NeedsConversion(_ context.Context, _ content.Store, desc ocispec.Descriptor) (bool, error) {
	return needsIndex(desc), nil
}

func needsIndex(desc ocispec.Descriptor) bool {
	return images.IsLayerType(desc.MediaType) && !chunked.Is(desc)
}

func (t compressionType) Compress(context.Context, compression.Config) (compression.Compressor, compression.Finalizer) {
	return t.target.format.compressor()
}

// ByPosition is the compression type that an image output reports to its inline cache. An inline cache identifies
// layers by their position in the image, so it can use the blobs that BuildKit already holds, and needs no
// conversion.
type ByPosition struct{ compression.Type }

// NeedsConversion implements compression.Type.
func (ByPosition) NeedsConversion(context.Context, content.Store, ocispec.Descriptor) (bool, error) {
	return false, nil
}

// IsByPosition reports whether config belongs to an inline cache.
func IsByPosition(config compression.Config) bool {
	_, is := config.Type.(ByPosition)
	return is
}

// GzipWithCopies is the compression type of a cache that lists the blobs of stock's gzip export, and also stores each
// layer as zstd:chunked.
type GzipWithCopies struct {
	compression.Type
	// Chunked is the compression of the copies. Offer must be called with the chains that have them.
	Chunked compression.Config
	Offer   func(*solver.Remote)
}

// IsChunked reports whether config asks for zstd:chunked.
func IsChunked(config compression.Config) bool {
	return config.Type != nil && config.Type.String() == Name
}
