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

// stateKey is the metadata key of a mount's state. It is set only while the directory alone does not hold the whole
// mount.
const stateKey = "lazylayer.cache-mount-v1"

// state is part of the on-disk format. The zero state means that the directory must be emptied.
type state struct {
	// Below is the stored mount that provides the files that no step has written to.
	Below *cachemount.Stored `json:"below,omitempty"`
	// Boot is the kernel's boot_id. The overlay does not sync the files that it copies up, so they cannot be trusted
	// after a reboot.
	Boot string `json:"boot,omitempty"`
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, a machine crash just goes undetected
	return strings.TrimSpace(string(id))
})

// stateOf returns a record's state. A state that cannot be decoded is returned as the zero state.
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
	text, _ := json.Marshal(s) // cannot fail, because its times were decoded from JSON
	return m.record.SetString(stateKey, string(text), "")
}

func (m *mount) clearState() error { return m.record.ClearValueAndIndex(stateKey, "") }

// BlobsInUse returns the blobs that lazy cache mounts still read their files from.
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
