package outputs

// A layer that was compressed only by a cache export has just a zstd blob, and BuildKit ships whichever blob a layer
// has. This file handles such layers in outputs that did not ask for zstd.

import (
	"context"
	"fmt"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/exporter/containerimage"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/progress"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

// hasDockerTypes reports whether the output uses Docker's media types, by the same rules as BuildKit's exporters.
func (o *output) hasDockerTypes(source *exporter.Source, build exporter.ExportBuildInfo) bool {
	if isSetTo(o.attrs, "oci-mediatypes", true) || isSetTo(o.attrs, "oci-mediatypes", false) {
		return isSetTo(o.attrs, "oci-mediatypes", false)
	}
	return o.name != client.ExporterOCI && !containerimage.DefaultOCITypes(build.CompatibilityVersion, source)
}

// unaskedZstd returns the positions of the layers that are zstd only because of a zstd:chunked cache.
func (o *output) unaskedZstd(remote *solver.Remote, wanted compression.Type) (positions []int) {
	if wanted == compression.Zstd || o.isRewritten() {
		return nil
	}
	base := o.build.BaseLayers(remote.Descriptors)
	for i, desc := range remote.Descriptors {
		if chunked.IsZstd(desc) && base[i].Digest != desc.Digest && o.build.MayBeConverted(desc) {
			positions = append(positions, i)
		}
	}
	return positions
}

// shippedRemotes is like originalRemotes, but warns about layers that are zstd only because of the cache. With
// Docker's media types, which do not support zstd, it converts those layers instead.
func (o *output) shippedRemotes(ctx context.Context, request compat.BlobsRequest) ([]*solver.Remote, error) {
	remotes, err := o.originalRemotes(ctx, request, nil)
	if err != nil {
		return nil, err
	}
	held, positions := remotes[0], o.unaskedZstd(remotes[0], request.Compression.Type)
	if len(positions) == 0 {
		return remotes, nil
	} else if !o.isDocker {
		o.warnOnce.Do(func() { o.warnOfZstd(ctx, len(positions), request.Compression.Type) })
		return remotes, nil
	}
	if remotes, err = o.originalRemotes(ctx, request, positions); err != nil {
		return nil, err
	}
	o.noteRemade(held.Descriptors, remotes[0].Descriptors, positions)
	return remotes, nil
}

// noteRemade records the conversions at the given positions, so that the cache keeps their blobs for later builds.
func (o *output) noteRemade(held, shipped []ocispec.Descriptor, positions []int) {
	for _, i := range positions {
		if o.name == client.ExporterImage && shipped[i].Digest != held[i].Digest {
			o.build.NewOriginals.Store(manifests.DiffID(held[i]), shipped[i])
		}
	}
}

func (o *output) warnOfZstd(ctx context.Context, layers int, wanted compression.Type) {
	line := fmt.Sprintf("%d of the image's layers are zstd and not %s, since a zstd:chunked cache made them. "+
		"Give the output force-compression=true if its users cannot read zstd, or compression=zstd if they can", layers, wanted)
	bklog.G(ctx).Warn(line)
	o.build.Warn(line)
	writer, _, _ := progress.NewFromContext(ctx)
	defer writer.Close()
	_ = writer.Write(identity.NewID(), client.VertexWarning{Level: 1, Short: []byte("lazylayer: " + line)})
}
