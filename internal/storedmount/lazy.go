package storedmount

import (
	"os"
	"path/filepath"
)

// LazyFiles is the directory in which a lazy mount keeps what its packs do not have. docs/format.md describes it.
type LazyFiles string

// Data returns the path of the file with the local extents.
func (dir LazyFiles) Data() string { return filepath.Join(string(dir), "data") }

func (dir LazyFiles) listing() string { return filepath.Join(string(dir), "listing") }

// Write stores the result of [Encode]. It must not run beside [LazyFiles.Read].
func (dir LazyFiles) Write(listing []byte) error {
	// ext4 writes a file to disk at once if it was truncated, or renamed over another.
	if err := os.RemoveAll(dir.listing()); err != nil {
		return err
	}
	return os.WriteFile(dir.listing(), listing, 0o600)
}

// Read returns the tree that was written last. Its Local is not set.
func (dir LazyFiles) Read(packs []Pack) (*Tree, error) {
	listing, err := os.ReadFile(dir.listing())
	if err != nil {
		return nil, err
	}
	return Decode(listing, packs)
}
