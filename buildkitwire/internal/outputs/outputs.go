// Package outputs keeps the blobs of a zstd:chunked cache out of image, OCI and Docker outputs, unless an output asks
// for that compression. It does so by giving BuildKit's exporters refs that return the blobs to ship.
//
// A substitute blob is matched by diff ID, which is unverified. So a substitute may come only from the images and
// caches that the same build names, or from the cache that supplied the layer itself.
package outputs

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/leases"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/compression"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/bases"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// annotationsAttribute chooses which tool's annotations announce the index: podman's or stargz's.
const annotationsAttribute = "zstd-chunked-annotations"

var imageOutputs = []string{client.ExporterImage, client.ExporterOCI, client.ExporterDocker}

// Outputs wraps a worker's exporters.
type Outputs struct {
	Store      content.Store
	Leases     leases.Manager
	Locations  *locations.Table
	Blobs      *blobs.Reader
	Downloader blobs.Downloader
	Waits      *blobs.Waits
	Converter  *compress.Converter
	Claims     *bases.Claims
	// PushEarly returns the sender for the layers of an image that is pushed to the given repositories.
	PushEarly func(context.Context, []locations.Repository) compress.Sender
	// Layers is nil if layers cannot be lazy.
	Layers Layers
}

// Layers is what outputs need of a lazy worker.
type Layers interface {
	// FetchAllFiles starts downloading all of a ref's files.
	FetchAllFiles(context.Context, cache.ImmutableRef, session.Group)
}

// Wrap returns the exporter to use instead of the stock exporter with the given name.
func (o *Outputs) Wrap(name string, stock exporter.Exporter) exporter.Exporter {
	if !slices.Contains(imageOutputs, name) {
		return filesExporter{stock, o}
	}
	return imageExporter{name, stock, o}
}

// confirm checks what an output is made of. The build may have shared its result with a build that has other imports.
func (o *Outputs) confirm(ctx context.Context, source *exporter.Source) error {
	return source.EachRef(func(ref cache.ImmutableRef) error {
		return o.Claims.Confirm(ctx, []*builds.Build{builds.Exporting(ctx)}, ref)
	})
}

// ApplyInlineCompression copies compression=zstd:chunked from an inline cache to the image outputs that hold its
// layers. BuildKit ignores the attribute on an inline cache.
func ApplyInlineCompression(request *controlapi.SolveRequest) error {
	if !slices.ContainsFunc(request.GetCache().GetExports(), func(cache *controlapi.CacheOptionsEntry) bool {
		return cache.GetType() == "inline" && cache.GetAttrs()["compression"] == compress.Name
	}) {
		return nil
	}
	for _, output := range request.GetExporters() {
		switch own := output.GetAttrs()["compression"]; {
		case !slices.Contains(imageOutputs, output.GetType()) || own == compress.Name:
		case own != "":
			return fmt.Errorf("an inline cache has its image's layers, so it cannot be %s while the output has compression=%s",
				compress.Name, own)
		case output.Attrs == nil:
			output.Attrs = map[string]string{"compression": compress.Name}
		default:
			output.Attrs["compression"] = compress.Name
		}
	}
	return nil
}

type imageExporter struct {
	name    string
	stock   exporter.Exporter
	outputs *Outputs
}

func (e imageExporter) Resolve(ctx context.Context, id int, attrs map[string]string) (_ exporter.ExporterInstance, err error) {
	o := &output{Outputs: e.outputs, name: e.name, attrs: attrs, build: builds.Exporting(ctx)}
	if o.asksForStocksBytes() {
		o.build.IsReproducible.Store(true)
	}
	sender := o.PushEarly(ctx, o.repositories())
	if attrs["compression"] == compress.Name {
		if attrs, err = o.takeChunked(ctx, sender); err != nil {
			return nil, err
		}
	} else if config, _ := compression.ParseAttributes(attrs); config.Type == compression.Gzip { // BuildKit reports any error
		o.gzip = o.Converter.ForGzipImage(ctx, config, sender)
	}
	if o.gzip == nil {
		o.build.HasOtherImages.Store(true)
	}
	if o.ExporterInstance, err = e.stock.Resolve(ctx, id, attrs); err != nil {
		return nil, err
	}
	return o, nil
}

// takeChunked sets the output up for zstd:chunked. It returns attributes that ask BuildKit's exporter for plain zstd,
// because that exporter parses the compression itself.
func (o *output) takeChunked(ctx context.Context, sender compress.Sender) (map[string]string, error) {
	config, err := compress.ParseAttributes(o.attrs)
	if err != nil {
		return nil, err
	}
	switch dialect := o.attrs[annotationsAttribute]; {
	case isSetTo(o.attrs, "oci-mediatypes", false):
		return nil, fmt.Errorf("compression=%s cannot be combined with oci-mediatypes=false: "+
			"only an OCI manifest can announce an index", compress.Name)
	case isSetTo(o.attrs, "rewrite-timestamp", true):
		return nil, fmt.Errorf("compression=%s cannot be combined with rewrite-timestamp=true, "+
			"for which BuildKit compresses each layer itself: run `lazylayerd convert` on the image instead", compress.Name)
	case dialect != "" && dialect != "podman" && dialect != "stargz":
		return nil, fmt.Errorf("%s=%q is neither podman nor stargz", annotationsAttribute, dialect)
	default:
		o.chunked, o.forStargz = new(o.Converter.ForImage(ctx, config, sender)), dialect == "stargz"
	}
	attrs := maps.Clone(o.attrs)
	delete(attrs, annotationsAttribute)
	attrs["compression"], attrs["force-compression"], attrs["oci-mediatypes"] = compression.Zstd.String(), "true", "true"
	return attrs, nil
}

// isSetTo reports whether a boolean attribute is set to want. An empty value means true, as in BuildKit.
func isSetTo(attrs map[string]string, key string, want bool) bool {
	text, set := attrs[key]
	value, err := strconv.ParseBool(text)
	return set && (text == "" && want || err == nil && value == want)
}
