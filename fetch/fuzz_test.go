package fetch

import (
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/profiles"
)

// FuzzHints fuzzes the parsers of two untrusted inputs: an access profile and a pack's records.
func FuzzHints(f *testing.F) {
	f.Add("v1:Y2Bg42bACRjhLAA", binary.LittleEndian.AppendUint32(make([]byte, sha256.Size+8), 5))
	path := filepath.Join(f.TempDir(), "0"+packSuffix)
	require.NoError(f, os.WriteFile(path, make([]byte, 100), 0o600))
	f.Fuzz(func(t *testing.T, profile string, records []byte) {
		const chunks = 40
		if waveOf, err := profiles.Decode(profile, chunks); err == nil {
			require.Len(t, waveOf, chunks)
		}
		require.NoError(t, os.WriteFile(path+recordsSuffix, records, 0o600))
		cache := &Cache{places: map[[sha256.Size]byte]place{}}
		p, err := openPack(path, cache.places)
		require.NoError(t, err)
		defer p.close()
		for sum := range cache.places {
			if encoded := cache.get(sum); encoded != nil {
				require.LessOrEqual(t, len(*encoded), 100)
			}
		}
	})
}
