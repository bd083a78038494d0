package layer

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/opencontainers/go-digest"
)

var errDisproved = errors.New("its index disagrees with its tar")

// DisprovedIndexes remembers for good, as an empty file each, the lazy layers that have
// served other files than their tars hold.
type DisprovedIndexes struct {
	dir string

	mu    sync.Mutex
	names map[string]bool
}

// LoadDisprovedIndexes reads those of a state directory.
func LoadDisprovedIndexes(stateDir string) (*DisprovedIndexes, error) {
	d := &DisprovedIndexes{dir: filepath.Join(stateDir, "disproved-v1"), names: map[string]bool{}}
	files, err := os.ReadDir(d.dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	for _, file := range files {
		d.names[file.Name()] = true
	}
	return d, nil
}

// disprovedName covers both digests: either may also belong to an honest layer.
func disprovedName(l Layer) string {
	return digest.FromString(l.Blob.String() + " " + l.Index.TOCDigest.String()).Encoded()
}

// DisprovedError says how a layer's index and its tar differ.
func DisprovedError(l Layer, difference error) *Error {
	return &Error{Fault: Disproved, Blob: l.Blob, Err: fmt.Errorf("%w: %w", errDisproved, difference)}
}

// Add lists a layer.
func (d *DisprovedIndexes) Add(l Layer) error {
	d.mu.Lock()
	d.names[disprovedName(l)] = true
	d.mu.Unlock()
	return errors.Join(os.MkdirAll(d.dir, 0o700), os.WriteFile(filepath.Join(d.dir, disprovedName(l)), nil, 0o600))
}

// First returns how many layers come before the first that is listed, and that one's refusal or nil.
func (d *DisprovedIndexes) First(layers []Layer) (sound int, refusal *Error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, l := range layers {
		if d.names[disprovedName(l)] {
			return i, &Error{Fault: Disproved, Blob: l.Blob, Err: fmt.Errorf("layer %s: %w", l.Blob, errDisproved)}
		}
	}
	return len(layers), nil
}
