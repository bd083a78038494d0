package buildkitwire

import (
	"context"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
)

// meteredStore adds BuildKit's own downloads to each layer's cost. Our reader counts the downloads of lazy layers.
type meteredStore struct {
	content.Store
	table     *layer.Table
	locations *locations.Table
}

func (s meteredStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var settings content.WriterOpts
	for _, opt := range opts {
		if err := opt(&settings); err != nil {
			return nil, err
		}
	}
	writer, err := s.Store.Writer(ctx, opts...)
	if err != nil || !compat.IsLayerDownload(settings) || s.locations.Get(settings.Desc.Digest).IsLazy() {
		return writer, err
	}
	charge := func(cost layer.Cost) { s.table.Charge(settings.Desc.Digest, cost) }
	charge(layer.Cost{Requests: 1})
	return meteredWriter{writer, charge}, nil
}

type meteredWriter struct {
	content.Writer
	charge func(layer.Cost)
}

func (w meteredWriter) Write(p []byte) (int, error) {
	w.charge(layer.Cost{Bytes: int64(len(p))})
	return w.Writer.Write(p)
}

// meterExtractions records BuildKit's own extractions, and how long builds wait for them.
func (s *setup) meterExtractions(stock diff.Applier) diff.Applier {
	return meteredApplier{stock, s.table}
}

type meteredApplier struct {
	diff.Applier
	table *layer.Table
}

func (a meteredApplier) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (
	ocispec.Descriptor, error,
) {
	a.table.ExtractedByBuildKit(desc.Digest, desc.Size)
	defer func(start time.Time) { a.table.Waited(desc.Digest, time.Since(start)) }(time.Now())
	return a.Applier.Apply(ctx, desc, mounts, opts...)
}
