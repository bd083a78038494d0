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

// DisprovedIndexes permanently remembers the lazy layers whose indexes were found to disagree with their tars.
// Each layer is recorded as an empty file.
type DisprovedIndexes struct {
	dir string

	mu    sync.Mutex
	names map[string]bool
}

// LoadDisprovedIndexes reads the disproved indexes recorded in a state directory.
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

// disprovedName combines the digests of the blob and the index, because either alone may also belong to a valid layer.
func disprovedName(l Layer) string {
	return digest.FromString(l.Blob.String() + " " + l.Index.TOCDigest.String()).Encoded()
}

// DisprovedError says how a layer's index and its tar differ.
func DisprovedError(l Layer, difference error) *Error {
	return &Error{Fault: Disproved, Blob: l.Blob, Err: fmt.Errorf("%w: %w", errDisproved, difference)}
}

// Add records a layer's index as disproved.
func (d *DisprovedIndexes) Add(l Layer) error {
	d.mu.Lock()
	d.names[disprovedName(l)] = true
	d.mu.Unlock()
	return errors.Join(os.MkdirAll(d.dir, 0o700), os.WriteFile(filepath.Join(d.dir, disprovedName(l)), nil, 0o600))
}

// First finds the first disproved layer. It returns the number of layers before that one, and an error for it.
// If no layer is disproved, it returns len(layers) and nil.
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
