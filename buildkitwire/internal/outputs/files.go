package outputs

import (
	"context"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/exporter"
	"github.com/moby/buildkit/session"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
)

// filesExporter wraps an exporter that reads every file of the mounted layers. It fetches the files in bulk, and
// shows in the progress output when a read has to wait.
type filesExporter struct {
	stock   exporter.Exporter
	outputs *Outputs
}

func (e filesExporter) Resolve(ctx context.Context, id int, attrs map[string]string) (exporter.ExporterInstance, error) {
	stock, err := e.stock.Resolve(ctx, id, attrs)
	if err != nil {
		return nil, err
	}
	if build := builds.Exporting(ctx); build != nil {
		build.WritesFiles.Store(true)
	}
	return filesOutput{stock, e.outputs}, nil
}

type filesOutput struct {
	exporter.ExporterInstance
	outputs *Outputs
}

func (o filesOutput) Export(ctx context.Context, source *exporter.Source, build exporter.ExportBuildInfo) (
	map[string]string, exporter.FinalizeFunc, exporter.DescriptorReference, error,
) {
	if err := o.outputs.confirm(ctx, source); err != nil {
		return nil, nil, nil, err
	}
	defer o.outputs.Waits.Show(ctx, builds.Exporting(ctx).Uses)()
	if layers := o.outputs.Layers; layers != nil {
		_ = source.EachRef(func(ref cache.ImmutableRef) error {
			layers.FetchAllFiles(ctx, ref, session.NewGroup(build.SessionID))
			return nil
		})
	}
	return o.ExporterInstance.Export(ctx, source, build)
}
