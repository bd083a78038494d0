package fetch

import (
	"crypto/sha256"
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzHints fuzzes the parser of a pack's records, which are not trusted.
func FuzzHints(f *testing.F) {
	f.Add(binary.LittleEndian.AppendUint32(make([]byte, sha256.Size+8), 5))
	path := filepath.Join(f.TempDir(), "0"+packSuffix)
	require.NoError(f, os.WriteFile(path, make([]byte, 100), 0o600))
	f.Fuzz(func(t *testing.T, records []byte) {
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
