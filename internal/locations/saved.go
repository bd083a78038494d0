package locations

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

// savedDir has a file for each blob that is deferred or has an original. The files are not synced, because losing
// one only costs a cache miss.
const savedDir = "sources-v1"

// savedEntry is the content of a file in savedDir. docs/format.md describes it.
type savedEntry struct {
	Layer     ocispec.Descriptor  `json:"layer"`
	Deferred  bool                `json:"kept,omitempty"`
	Original  *ocispec.Descriptor `json:"original,omitempty"`
	Locations []savedLocation     `json:"locations,omitempty"`
}

type savedLocation struct {
	Repository string            `json:"repository,omitempty"`
	Insecure   bool              `json:"insecure,omitempty"`
	Store      map[string]string `json:"store,omitempty"`
}

// OpenTable loads the entries that earlier runs saved in a state directory, and saves entries there from now on.
// reopen recreates a Store from its SavedAttributes.
func OpenTable(stateDir string, builds Builds, reopen func(attributes map[string]string) *Store) (*Table, error) {
	dir := filepath.Join(stateDir, savedDir)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	t := NewTable(builds)
	files, err := os.ReadDir(dir)
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		if err := t.load(path, reopen); err != nil {
			logrus.Warnf("%s is dropped: %v", path, errors.Join(err, os.Remove(path)))
		}
	}
	t.dir = dir
	return t, err
}

func (t *Table) load(path string, reopen func(map[string]string) *Store) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var saved savedEntry
	if err := json.Unmarshal(text, &saved); err != nil {
		return err
	}
	blob := saved.Layer.Digest
	if _, ok := t.Add(saved.Layer); !ok || fileName(blob) != filepath.Base(path) {
		return errors.New("it does not describe its layer")
	}
	for _, location := range slices.Backward(saved.Locations) {
		if name, err := reference.ParseNormalizedNamed(location.Repository); err == nil {
			t.AddLocation(blob, Location{Repository: Repository{name, location.Insecure}})
		} else if location.Store != nil {
			t.AddLocation(blob, Location{Store: reopen(location.Store)})
		}
	}
	t.update(blob, func(e *Entry) {
		e.IsDeferred, e.Original, e.saved, e.Named = saved.Deferred, saved.Original, string(text), time.Time{}
	})
	return nil
}

func fileName(blob digest.Digest) string { return blob.Algorithm().String() + "-" + blob.Encoded() }

// save brings an entry's file up to date. The caller holds t.updating.
func (t *Table) save(blob digest.Digest, e *Entry) {
	if t.dir == "" || e.DiffID == "" {
		return
	}
	var text []byte
	if e.isWorthSaving() {
		text, _ = json.Marshal(e.toSaved()) // these types always marshal
	}
	if string(text) == e.saved {
		return
	}
	e.saved = string(text)
	if err := replaceOrRemove(filepath.Join(t.dir, fileName(blob)), text); err != nil {
		logrus.Warnf("layer %s may be a cache miss after a restart: %v", blob, err)
	}
}

func replaceOrRemove(path string, text []byte) error {
	if text == nil {
		return os.RemoveAll(path)
	}
	if err := os.WriteFile(path+".new", text, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func (e Entry) isWorthSaving() bool { return e.IsDeferred || e.Original != nil }

func (e Entry) toSaved() savedEntry {
	saved := savedEntry{Layer: e.Descriptor(), Deferred: e.IsDeferred, Original: e.Original}
	for _, l := range e.Locations {
		if l.Store == nil {
			repository := savedLocation{Repository: l.Repository.Name.String(), Insecure: l.Repository.Insecure}
			saved.Locations = append(saved.Locations, repository)
		} else if !l.holdsSecret() {
			saved.Locations = append(saved.Locations, savedLocation{Store: l.Store.SavedAttributes})
		}
	}
	return saved
}
