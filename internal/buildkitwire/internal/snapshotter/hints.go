package snapshotter

import (
	"strings"

	"github.com/containerd/containerd/v2/core/snapshots"
)

// HintPrefix starts the labels by which BuildKit says where a layer is and
// whose credentials reach it.
const HintPrefix = "containerd.io/snapshot/remote/stargz."

// Hints returns the values of a label, whose key BuildKit may have ended in an ID. The
// exact key is BuildKit's own, and hides those that a manifest's annotations can add.
func Hints(labels map[string]string, key string) (values []string) {
	if exact := labels[key]; exact != "" && key != HintPrefix+"session" {
		return []string{exact}
	}
	for candidate, value := range labels {
		if strings.HasPrefix(candidate, key+".") && value != "" {
			values = append(values, value)
		}
	}
	return values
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
