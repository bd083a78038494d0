package compat

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
)

const layerDownloadPrefix = "layer-"

// LayerDownloadRef is the name of the writer with which BuildKit downloads a layer.
func LayerDownloadRef(blob digest.Digest) string { return layerDownloadPrefix + blob.String() }

// IsLayerDownload reports whether a writer is BuildKit's download of a layer, judging by the writer's name.
func IsLayerDownload(writer content.WriterOpts) bool {
	return strings.HasPrefix(writer.Ref, layerDownloadPrefix) && writer.Desc.Digest != ""
}

// OpenDownload opens the file that a writer of the worker's content store is still writing. The store itself exposes a
// blob only once it is complete.
func OpenDownload(workerDir, writerRef string) (*os.File, error) {
	all := filepath.Join(workerDir, "content", "ingest")
	ingests, err := os.ReadDir(all)
	for _, ingest := range ingests {
		dir := filepath.Join(all, ingest.Name())
		if stored, _ := os.ReadFile(filepath.Join(dir, "ref")); strings.HasSuffix(string(stored), "/"+writerRef) {
			return os.Open(filepath.Join(dir, "data"))
		}
	}
	return nil, errors.Join(os.ErrNotExist, err)
}
