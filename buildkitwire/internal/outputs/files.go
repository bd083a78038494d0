package outputs

import (
	"context"

	"github.com/moby/buildkit/exporter"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// filesExporter reads mounted layers, so its progress has to say when such a read waits.
type filesExporter struct {
	stock   exporter.Exporter
	catalog *origin.Catalog
}

func (e filesExporter) Resolve(ctx context.Context, id int, attrs map[string]string) (exporter.ExporterInstance, error) {
	stock, err := e.stock.Resolve(ctx, id, attrs)
	if err != nil {
		return nil, err
	}
	if build := builds.Exporting(ctx); build != nil {
		build.WritesFiles.Store(true)
	}
	return filesOutput{stock, e.catalog}, nil
}

type filesOutput struct {
	exporter.ExporterInstance
	catalog *origin.Catalog
}

func (o filesOutput) Export(ctx context.Context, source *exporter.Source, build exporter.ExportBuildInfo) (
	map[string]string, exporter.FinalizeFunc, exporter.DescriptorReference, error,
) {
	defer o.catalog.ShowWaits(ctx, builds.Exporting(ctx).Uses)()
	return o.ExporterInstance.Export(ctx, source, build)
}
