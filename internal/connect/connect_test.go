package connect

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzAddress only parses addresses, and makes no connection.
func FuzzAddress(f *testing.F) {
	for _, address := range []string{"/run/sock", "unix://sock", "tcp://127.0.0.1:1", "ssh://ci:secret@127.0.0.1/sock", "kube-pod://pod?namespace=n"} {
		f.Add(address)
	}
	f.Fuzz(func(t *testing.T, text string) {
		address, err := parseAddress(text)
		if err != nil {
			require.Equal(t, "the builder's address: "+errAddressForm.Error(), err.Error(), "it may hold a password")
			return
		}
		target, _, err := route(address)
		require.True(t, err != nil || strings.HasPrefix(target, "passthrough:"), target)
	})
}
