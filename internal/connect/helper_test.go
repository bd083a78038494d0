package connect

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/moby/buildkit/client/connhelper"
	"github.com/stretchr/testify/require"
)

func TestAHelperThatEndsBeforeAWriteStillSaysWhy(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "ssh"), []byte("#!/bin/sh\necho 'Permission denied' >&2; exit 255"), 0o755))
	t.Setenv("PATH", dir)
	helper, err := connhelper.GetConnectionHelper("ssh://127.0.0.1")
	require.NoError(t, err)
	pipes, err := throughHelper(helper.ContextDialer)(t.Context(), "")
	require.NoError(t, err)
	defer pipes.Close()
	_, err = pipes.Write(make([]byte, 4<<20)) // more than a pipe holds, so the write sees the command exit
	require.NoError(t, err)
	_, err = io.ReadAll(pipes)
	require.ErrorContains(t, err, "Permission denied")
}
