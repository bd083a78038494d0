package harness

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAFreeAddressGoesToNoOtherListener(t *testing.T) {
	reserved := map[string]bool{}
	for range 100 {
		address, err := FreeAddress()
		require.NoError(t, err)
		own, err := net.Listen("tcp", address)
		require.NoError(t, err)
		require.NoError(t, own.Close())
		_, err = net.Dial("tcp", address)
		require.ErrorIs(t, err, unix.ECONNREFUSED)
		reserved[address] = true
	}
	for range 2000 {
		other, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		require.NoError(t, other.Close())
		require.NotContains(t, reserved, other.Addr().String())
	}
}
