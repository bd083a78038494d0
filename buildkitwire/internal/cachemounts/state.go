package cachemounts

import (
	"cmp"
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
	// Lazy is the stored mount whose packs have the contents that no step has written. The directory is its
	// [storedmount.LazyFiles].
	Lazy *storedmount.Stored `json:"lazy,omitempty"`
	// Below is set only by earlier releases. The directory is then the upper directory of an overlay on that mount.
	Below *storedmount.Stored `json:"below,omitempty"`
	// Listing replaces Below's own, if its times were changed. The blob is under listingKey.
	Listing storedmount.Blob `json:"listing,omitzero"`
	// Swap is the inode number of the complete directory, while that takes the place of the lazy one.
	Swap uint64 `json:"swap,omitempty"`
	// Boot is set only by earlier releases, which had no journal. It is the kernel's boot_id when the mount was restored.
	Boot string `json:"boot,omitempty"`
}

// stored returns the stored mount that the directory depends on, or nil.
func (s state) stored() *storedmount.Stored { return cmp.Or(s.Lazy, s.Below) }

// isTorn reports whether an earlier release's writes to upper were cut short, by a reboot or by the daemon's death.
func (s state) isTorn(upper string) bool {
	if s.Boot == "" {
		return false
	}
	_, err := os.Lstat(lazyworker.VolatileMarker(upper))
	return s.Boot != disk.BootID() || !errors.Is(err, os.ErrNotExist)
}

// IsLazy reports whether a snapshot is the directory of a lazy cache mount.
func IsLazy(records *metadata.Store, snapshot string) bool {
	var text string
	if item, ok := records.Get(snapshot); ok && item.Get(stateKey) != nil {
		_ = item.Get(stateKey).Unmarshal(&text) // a damaged state empties its mount anyway
	}
	return decodeState(text).stored() != nil
}

// stateOf returns a record's state. A state that cannot be decoded is returned as the zero state.
func stateOf(record cache.RefMetadata) (s state, isSet bool) {
	text := record.GetString(stateKey)
	return decodeState(text), text != ""
}

func decodeState(text string) (s state) {
	if json.Unmarshal([]byte(text), &s) != nil || s.stored() != nil && !s.stored().IsValid() {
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
		if s, _ := stateOf(record); s.stored() != nil {
			for _, blob := range s.stored().Blobs() {
				blobs = append(blobs, blob.Digest)
			}
		}
	}
	return blobs, err
}
