package snapshotter

import (
	"fmt"

	"github.com/containerd/containerd/v2/core/snapshots"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

const (
	// layerLabel is stored in the state directory, so its value has a version.
	layerLabel       = "containerd.io/snapshot/lazylayer.layer"
	layerLabelFormat = "v1 %s %s %d %d"
	// remoteLabel tells BuildKit that a snapshot depends on its source.
	remoteLabel = "containerd.io/snapshot/remote"
)

// LazyLabels asks Prepare to make the snapshot target from a layer.
func LazyLabels(target string, layer mountserver.Layer) snapshots.Opt {
	return snapshots.WithLabels(map[string]string{
		snapshots.LabelSnapshotRef: target,
		layerLabel:                 fmt.Sprintf(layerLabelFormat, layer.Blob, layer.Index.TOCDigest, layer.Index.BlobSize, layer.Index.TailSize),
	})
}

func parseLayerLabel(value string) (layer mountserver.Layer, err error) {
	_, err = fmt.Sscanf(value, layerLabelFormat, &layer.Blob, &layer.Index.TOCDigest, &layer.Index.BlobSize, &layer.Index.TailSize)
	if err != nil {
		return layer, fmt.Errorf("this release cannot read the snapshot label %s=%q: %w", layerLabel, value, err)
	}
	return layer, nil
}
