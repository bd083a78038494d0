package buildkitd

import (
	"testing"

	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/stretchr/testify/require"
)

// FuzzSettings wants a reason for whatever it refuses.
func FuzzSettings(f *testing.F) {
	f.Add("\ufeffdebug = true\r\n[worker.oci]\r\nreservedSpace = \"10%\"\r\n[registry.\"a\"]\r\nmirrors = [\"b\"]\r\n[worker.containerd]\r\nenabled = false", "1,2,3")
	f.Fuzz(func(t *testing.T, file, sizes string) {
		cfg, err := ParseConfig([]byte(file))
		if err == nil {
			err = checkConfig(cfg)
		}
		for _, err := range []error{err, setGCSizes(&config.GCConfig{}, sizes)} {
			require.True(t, err == nil || err.Error() != "")
		}
	})
}
