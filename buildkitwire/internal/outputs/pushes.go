package outputs

import (
	"context"
	"strings"

	"github.com/distribution/reference"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/solver"

	"github.com/lazylayer/lazylayer/internal/locations"
)

// repositories returns where the output is pushed to. BuildKit reports the names that it cannot parse.
func (o *output) repositories() (all []locations.Repository) {
	if o.name != client.ExporterImage || !isSetTo(o.attrs, "push", true) {
		return nil
	}
	for text := range strings.SplitSeq(o.attrs["name"], ",") {
		if name, err := reference.ParseNormalizedNamed(text); err == nil {
			insecure := isSetTo(o.attrs, "registry.insecure", true)
			all = append(all, locations.Repository{Name: reference.TagNameOnly(reference.TrimNamed(name)), Insecure: insecure})
		}
	}
	return all
}

// noteShipped tells the build's caches which blobs the image has, and whether a repository will supply them.
func (o *output) noteShipped(image *solver.Remote) {
	isPushed := len(o.repositories()) > 0
	for _, desc := range image.Descriptors {
		o.shipped.Store(desc.Digest, struct{}{})
		if isPushed {
			o.build.IsPushed.Store(desc.Digest, true)
		} else {
			o.build.IsPushed.LoadOrStore(desc.Digest, false)
		}
	}
}

// afterEarlyUploads makes BuildKit's push wait for the blobs that are on their way, which it would otherwise send again.
func (o *output) afterEarlyUploads(push exporter.FinalizeFunc) exporter.FinalizeFunc {
	if push == nil {
		return nil
	}
	return func(ctx context.Context) error {
		for _, to := range o.build.Pushes() {
			for blob := range o.shipped.Range {
				to.Await(ctx, blob)
			}
		}
		return push(ctx)
	}
}
