// Package images converts and opens what the command line names: a layer file,
// or an image or a BuildKit cache in a registry. Credentials come from the
// Docker configuration and its helpers.
package images

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distribution/reference"
)

var errOCILayout = errors.New("OCI layouts are not supported: name a layer file or a registry reference")

// isFile tells a layer file's path from a registry reference. What looks like a
// path counts as one even if it is missing, so that a typo is not sent to a registry.
func isFile(location string) bool {
	if _, err := os.Lstat(location); err == nil {
		return true
	}
	return strings.HasPrefix(location, "/") || strings.HasPrefix(location, ".") ||
		!strings.Contains(location, ":") && slices.Contains([]string{".tar", ".gz", ".tgz", ".zst", ".zstd"}, strings.ToLower(filepath.Ext(location)))
}

func parseReference(location string) (reference.Named, error) {
	if strings.HasPrefix(location, "oci:") {
		return nil, fmt.Errorf("%q: %w", location, errOCILayout)
	}
	name, err := reference.ParseDockerRef(location)
	if err != nil {
		return nil, fmt.Errorf("%q is neither a file nor a registry reference: %w", location, err)
	}
	return name, nil
}

func openLayerFile(path string) (*os.File, int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil && info.IsDir() {
		err = fmt.Errorf("%s is a directory, not a layer", path)
	}
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	return file, info.Size(), nil
}
