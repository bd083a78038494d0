package cachemounts

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"sync"

	"github.com/moby/buildkit/cache"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/cachemount"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// stateKey is in the record of each mount whose directory is not, by itself, the whole mount.
const stateKey = "lazylayer.cache-mount-v1"

// state is part of the stored format. The zero state says that the directory is to be emptied.
type state struct {
	// Below has the files that no step has written to.
	Below *cachemount.Stored `json:"below,omitempty"`
	// Boot is the kernel's boot_id. The overlay does not sync the files that it copies up, so they are in doubt after any other.
	Boot string `json:"boot,omitempty"`
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without one, a crash is all that goes unnoticed
	return strings.TrimSpace(string(id))
})

// stateOf returns the zero state for one that cannot be read.
func stateOf(record cache.RefMetadata) (s state, isSet bool) {
	text := record.GetString(stateKey)
	return decodeState(text), text != ""
}

func decodeState(text string) (s state) {
	if json.Unmarshal([]byte(text), &s) != nil || s.Below != nil && !s.Below.IsValid() {
		return state{}
	}
	return s
}

func (m *mount) saveState(s state) error {
	text, _ := json.Marshal(s) // its times came from JSON
	return m.record.SetString(stateKey, string(text), "")
}

func (m *mount) clearState() error { return m.record.ClearValueAndIndex(stateKey, "") }

// BlobsInUse returns those that some mount's files are still in.
func BlobsInUse(ctx context.Context, store cache.MetadataStore) (blobs []digest.Digest, err error) {
	records, err := compat.CacheMounts(ctx, store)
	for _, record := range records {
		if s, _ := stateOf(record); s.Below != nil {
			for _, blob := range s.Below.Blobs() {
				blobs = append(blobs, blob.Digest)
			}
		}
	}
	return blobs, err
}
