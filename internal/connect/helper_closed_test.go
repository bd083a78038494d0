package connect

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// closedPipe acts like a command's stdin after the command has been waited for.
type closedPipe struct{ net.Conn }

func (closedPipe) Write([]byte) (int, error) {
	return 0, &os.PathError{Op: "write", Path: "|1", Err: os.ErrClosed}
}

func TestAWriteToAHelperThatWasWaitedForLeavesTheErrorToTheReader(t *testing.T) {
	n, err := helperPipes{closedPipe{}}.Write([]byte("preface"))
	require.NoError(t, err)
	require.Equal(t, len("preface"), n)
}
