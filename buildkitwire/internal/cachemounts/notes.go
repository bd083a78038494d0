package cachemounts

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// notesKey is the metadata key of a mount's notes.
const notesKey = "lazylayer.cache-mount-notes-v1"

// notes are a mount's history. They are part of the on-disk format.
type notes struct {
	// Targets are the paths at which steps have mounted it, here or before it was restored.
	Targets []string `json:"targets,omitempty"`
	// Peers has a mark for each mount that a step has used together with this one, by that mount's label.
	Peers map[string]string `json:"peers,omitempty"`
	// Unrestored is when the mount started without a sound stored copy, which it must then not replace.
	Unrestored time.Time `json:"unrestored,omitzero"`
	// Origin is the listing that the mount started from, or was last exported as. Its next export replaces that copy.
	Origin  digest.Digest       `json:"origin,omitempty"`
	Writers storedmount.Writers `json:"writers,omitzero"`
}

func decodeNotes(text string) (n notes) {
	_ = json.Unmarshal([]byte(text), &n) // a mount without notes has the zero value
	return n
}

func (m *mount) notes() notes { return decodeNotes(m.record.GetString(notesKey)) }

func (m *mount) changeNotes(change func(*notes)) error {
	m.noting.Lock()
	defer m.noting.Unlock()
	n := m.notes()
	before, _ := json.Marshal(n) // these types always marshal
	change(&n)
	after, _ := json.Marshal(n)
	if slices.Equal(before, after) {
		return nil
	}
	return m.record.SetString(notesKey, string(after), "")
}

func (m *mount) addTargets(targets []string) error {
	return m.changeNotes(func(n *notes) { n.Targets = union(n.Targets, targets) })
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}
