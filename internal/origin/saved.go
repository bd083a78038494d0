package origin

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
)

// savedDir has a file for each blob that is kept or has an original. The files are not synced, because losing
// one only costs a cache miss.
const savedDir = "sources-v1"

// savedEntry is the content of a file in savedDir. docs/format.md describes it.
type savedEntry struct {
	Layer     ocispec.Descriptor  `json:"layer"`
	Kept      bool                `json:"kept,omitempty"`
	Original  *ocispec.Descriptor `json:"original,omitempty"`
	Locations []savedLocation     `json:"locations,omitempty"`
}

type savedLocation struct {
	Repository string            `json:"repository,omitempty"`
	Insecure   bool              `json:"insecure,omitempty"`
	Store      map[string]string `json:"store,omitempty"`
}

// Restore loads the entries that earlier runs saved in a state directory, and saves entries there from now on.
func (c *Catalog) Restore(stateDir string) error {
	dir := filepath.Join(stateDir, savedDir)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		if err := c.restoreFile(path); err != nil {
			logrus.Warnf("%s is dropped: %v", path, errors.Join(err, os.Remove(path)))
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dir, c.files.dir = dir, stateDir
	return err
}

func (c *Catalog) restoreFile(path string) error {
	var saved savedEntry
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil {
		return err
	}
	blob := saved.Layer.Digest
	if _, ok := c.Add(saved.Layer); !ok || fileName(blob) != filepath.Base(path) {
		return errors.New("it does not describe its layer")
	}
	for _, location := range slices.Backward(saved.Locations) {
		if name, err := reference.ParseNormalizedNamed(location.Repository); err == nil {
			c.AddLocation(blob, Location{Repository: Repository{name, location.Insecure}})
		} else if location.Store != nil {
			c.AddLocation(blob, Location{Store: c.ReopenStore(location.Store)})
		}
	}
	c.update(blob, func(e *entry) {
		e.kept, e.original, e.saved, e.named = saved.Kept, saved.Original, string(text), time.Time{}
	})
	return nil
}

func fileName(blob digest.Digest) string { return blob.Algorithm().String() + "-" + blob.Encoded() }

// save brings an entry's file up to date. The caller holds c.mu.
func (c *Catalog) save(blob digest.Digest, e *entry) {
	if c.dir == "" || e.description.DiffID == "" {
		return
	}
	var text []byte
	if e.kept || e.original != nil {
		text, _ = json.Marshal(e.toSaved()) // these types always marshal
	}
	if string(text) == e.saved {
		return
	}
	var err error
	if path := filepath.Join(c.dir, fileName(blob)); text == nil {
		err = os.RemoveAll(path)
	} else if err = os.WriteFile(path+".new", text, 0o600); err == nil {
		err = os.Rename(path+".new", path)
	}
	if e.saved = string(text); err != nil {
		logrus.Warnf("layer %s may be a cache miss after a restart: %v", blob, err)
	}
}

func (e *entry) toSaved() savedEntry {
	saved := savedEntry{Layer: e.description.Descriptor(), Kept: e.kept, Original: e.original}
	for _, known := range e.locations {
		if known.Store == nil {
			saved.Locations = append(saved.Locations, savedLocation{Repository: known.Repository.Name.String(), Insecure: known.Repository.Insecure})
		} else if known.Store.SavedAttributes != nil {
			saved.Locations = append(saved.Locations, savedLocation{Store: known.Store.SavedAttributes})
		}
	}
	return saved
}
