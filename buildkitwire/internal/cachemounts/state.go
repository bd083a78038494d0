package cachemounts

import (
	"context"
	"encoding/json"
	"errors"
	"os"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/worker/lazyworker"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/storedmount"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

// stateKey is the metadata key of a mount's state. It is set only while the directory alone does not hold the whole
// mount.
const stateKey = "lazylayer.cache-mount-v1"

// state is part of the on-disk format. The zero state means that the directory must be emptied.
type state struct {
	// Below is the stored mount that provides the files that no step has written to.
	Below *storedmount.Stored `json:"below,omitempty"`
	// Listing replaces Below's own after its times have been changed. The blob is under listingKey.
	Listing storedmount.Blob `json:"listing,omitzero"`
	// Swap is the inode number of the complete directory, while that takes the place of the upper directory.
	Swap uint64 `json:"swap,omitempty"`
	// Boot is set only by earlier releases, which had no journal. It is the kernel's boot_id when the mount was restored.
	Boot string `json:"boot,omitempty"`
}

// isTorn reports whether an earlier release's writes to upper were cut short, by a reboot or by the daemon's death.
func (s state) isTorn(upper string) bool {
	if s.Boot == "" {
		return false
	}
	_, err := os.Lstat(lazyworker.VolatileMarker(upper))
	return s.Boot != disk.BootID() || !errors.Is(err, os.ErrNotExist)
}

// IsLazy reports whether a snapshot is the upper directory of a lazy cache mount.
func IsLazy(records *metadata.Store, snapshot string) bool {
	var text string
	if item, ok := records.Get(snapshot); ok && item.Get(stateKey) != nil {
		_ = item.Get(stateKey).Unmarshal(&text) // a damaged state empties its mount anyway
	}
	return decodeState(text).Below != nil
}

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
