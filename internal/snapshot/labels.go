package snapshot

import (
	"fmt"
	"strings"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// OwnLabelPrefix is the prefix of our own labels, which no client may set.
const OwnLabelPrefix = "containerd.io/snapshot/lazylayer."

// These labels are stored in the state directory, so their values have a version.
const (
	// layerLabel marks a snapshot whose directory is a FUSE mount.
	layerLabel     = OwnLabelPrefix + "layer"
	lazyFormat     = "v1 %s %s %d %d"
	streamedPrefix = "streamed-v1 "
	streamedFormat = streamedPrefix + "%s %s %d"

	// usageLabel replaces layerLabel once the layer is extracted. It also names the blob whose chunks are removed
	// together with the snapshot.
	usageLabel  = OwnLabelPrefix + "usage"
	usageFormat = "v1 %d %d %s"
)

func formatLayerLabel(l layer.Layer) string {
	if l.IsStreamed() {
		return fmt.Sprintf(streamedFormat, l.Blob, l.DiffID, l.Size())
	}
	return fmt.Sprintf(lazyFormat, l.Blob, l.Index.TOCDigest, l.Size(), l.Index.TailSize)
}

// LayerOf returns the layer that a snapshot serves through FUSE, if it does.
func LayerOf(info snapshots.Info) (layer.Layer, bool) {
	l, err := parseLayerLabel(info.Labels[layerLabel])
	return l, err == nil
}

func parseLayerLabel(value string) (l layer.Layer, err error) {
	if strings.HasPrefix(value, streamedPrefix) {
		l.Kind = layer.KindStreamed
		_, err = fmt.Sscanf(value, streamedFormat, &l.Blob, &l.DiffID, &l.Index.BlobSize)
	} else {
		l.Kind = layer.KindLazy
		_, err = fmt.Sscanf(value, lazyFormat, &l.Blob, &l.Index.TOCDigest, &l.Index.BlobSize, &l.Index.TailSize)
	}
	if err != nil {
		return layer.Layer{}, fmt.Errorf("this release cannot read the snapshot label %s=%q: %w", layerLabel, value, err)
	}
	return l, nil
}

func parseUsageLabel(value string) (usage snapshots.Usage, blob digest.Digest, err error) {
	_, err = fmt.Sscanf(value, usageFormat, &usage.Size, &usage.Inodes, &blob)
	return usage, blob, err
}

// blobOf returns the blob that a snapshot is or was mounted from, or "" if the snapshot was never mounted.
func blobOf(info snapshots.Info) digest.Digest {
	if l, mounted := LayerOf(info); mounted {
		return l.Blob
	}
	_, blob, _ := parseUsageLabel(info.Labels[usageLabel])
	return blob
}

// LabelsOf returns the labels that options set.
func LabelsOf(opts []snapshots.Opt) (map[string]string, error) {
	var info snapshots.Info
	for _, opt := range opts {
		if err := opt(&info); err != nil {
			return nil, err
		}
	}
	return info.Labels, nil
}
