package snapshotter

import (
	"fmt"
	"strings"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

// OwnLabelPrefix starts the labels that no client may set.
const OwnLabelPrefix = "containerd.io/snapshot/lazylayer."

// These labels are stored in the state directory, so their values have a version.
const (
	// layerLabel marks a snapshot whose directory is a FUSE mount.
	layerLabel     = OwnLabelPrefix + "layer"
	lazyFormat     = "v1 %s %s %d %d"
	streamedPrefix = "streamed-v1 "
	streamedFormat = streamedPrefix + "%s %s %d"

	// usageLabel takes its place once the layer is extracted. It names the blob whose chunks go with it.
	usageLabel  = OwnLabelPrefix + "usage"
	usageFormat = "v1 %d %d %s"
)

// RemoteLabel tells BuildKit that a snapshot depends on its source. BuildKit then
// says what it expects of the snapshot before each use, at the cost of two commits.
const RemoteLabel = "containerd.io/snapshot/remote"

// LayerLabels asks Prepare to make the snapshot target from a layer.
func LayerLabels(target string, layer mountserver.Layer) snapshots.Opt {
	return snapshots.WithLabels(map[string]string{snapshots.LabelSnapshotRef: target, layerLabel: formatLayerLabel(layer)})
}

func formatLayerLabel(layer mountserver.Layer) string {
	if layer.IsStreamed() {
		return fmt.Sprintf(streamedFormat, layer.Blob, layer.DiffID, layer.Index.BlobSize)
	}
	return fmt.Sprintf(lazyFormat, layer.Blob, layer.Index.TOCDigest, layer.Index.BlobSize, layer.Index.TailSize)
}

// LayerOf returns the layer that a snapshot serves through FUSE, if it does.
func LayerOf(info snapshots.Info) (mountserver.Layer, bool) {
	layer, err := parseLayerLabel(info.Labels[layerLabel])
	return layer, err == nil
}

func parseLayerLabel(value string) (layer mountserver.Layer, err error) {
	if strings.HasPrefix(value, streamedPrefix) {
		_, err = fmt.Sscanf(value, streamedFormat, &layer.Blob, &layer.DiffID, &layer.Index.BlobSize)
	} else {
		_, err = fmt.Sscanf(value, lazyFormat, &layer.Blob, &layer.Index.TOCDigest, &layer.Index.BlobSize, &layer.Index.TailSize)
	}
	if err != nil {
		return layer, fmt.Errorf("this release cannot read the snapshot label %s=%q: %w", layerLabel, value, err)
	}
	return layer, nil
}

func parseUsageLabel(value string) (usage snapshots.Usage, blob digest.Digest, err error) {
	_, err = fmt.Sscanf(value, usageFormat, &usage.Size, &usage.Inodes, &blob)
	return usage, blob, err
}

// blobOf returns the blob that a snapshot is, or was, mounted from. It is empty for any other.
func blobOf(info snapshots.Info) digest.Digest {
	if layer, mounted := LayerOf(info); mounted {
		return layer.Blob
	}
	_, blob, _ := parseUsageLabel(info.Labels[usageLabel])
	return blob
}
