package buildkitd

import (
	"bytes"
	"testing"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/stretchr/testify/require"
)

// FuzzSettings checks that ParseConfig accepts every file that BuildKit's loader accepts, and that
// sizes do not overflow.
func FuzzSettings(f *testing.F) {
	f.Add("\ufeffdebug = true\r\n[worker.oci]\r\nreservedSpace = \"10%\"\r\n[registry.\"a\"]\r\nmirrors = [\"b\"]\r\n[worker.containerd]\r\nenabled = false", "1,2,3")
	f.Add("later = 1\n[worker.containerd]\ngc = true\n[[later-too]]\nkey = 1", "9223372036855")
	f.Fuzz(func(t *testing.T, file, sizes string) {
		cfg, warnings, err := ParseConfig([]byte(file))
		if _, stockErr := config.Load(bytes.NewReader([]byte(file))); stockErr == nil {
			require.NoError(t, err)
		}
		if err == nil && checkConfig(cfg) == nil {
			dropIgnored(cfg, &warnings)
		}
		if gc := (config.GCConfig{}); setGCSizes(&gc, sizes) == nil && gc.GCReservedSpace.Bytes < 0 {
			require.Contains(t, sizes, "-")
		}
	})
}
