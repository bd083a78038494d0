package mountserver

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/syncmap"
)

// ErrDisproved means that a lazy layer has served other files than its tar holds.
var ErrDisproved = errors.New("its index disagrees with its tar")

// disproved remembers such layers for good, as an empty file each.
type disproved struct {
	dir   string
	names syncmap.Map[string, nothing]
}

func loadDisproved(stateDir string) (*disproved, error) {
	d := &disproved{dir: filepath.Join(stateDir, "disproved-v1")}
	files, err := os.ReadDir(d.dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	for _, file := range files {
		d.names.Store(file.Name(), nothing{})
	}
	return d, nil
}

// disprovedName covers both digests: either may also belong to an honest layer.
func disprovedName(layer Layer) string {
	return digest.FromString(layer.Blob.String() + " " + layer.Index.TOCDigest.String()).Encoded()
}

func (d *disproved) add(layer Layer) error {
	d.names.Store(disprovedName(layer), nothing{})
	return errors.Join(os.MkdirAll(d.dir, 0o700), os.WriteFile(filepath.Join(d.dir, disprovedName(layer)), nil, 0o600))
}

// first returns how many layers come before the first disproved one, and its refusal or nil.
func (d *disproved) first(layers []Layer) (sound int, _ *Declined) {
	sound = slices.IndexFunc(layers, func(layer Layer) bool {
		_, listed := d.names.Load(disprovedName(layer))
		return listed
	})
	if sound < 0 {
		return len(layers), nil
	}
	return sound, &Declined{Reason: fmt.Sprintf("layer %s: %v", layers[sound].Blob, ErrDisproved), ForItsIndex: true}
}
