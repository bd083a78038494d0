package growing_test

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/util/growing"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// begin returns a file of six bytes, none of which has been announced.
func begin(t *testing.T) *growing.File {
	onDisk, err := scratch.File(t.TempDir())
	require.NoError(t, err)
	_, err = onDisk.WriteString("abcdef")
	require.NoError(t, err)
	file := growing.New()
	file.Begin(onDisk)
	t.Cleanup(func() { _ = file.Close() })
	return file
}

func TestAReaderGetsOnlyWhatWasAnnouncedAndWaitsForTheRest(t *testing.T) {
	file := begin(t)
	reader, buffer := file.Reader(t.Context()), make([]byte, 10)
	file.Grow(2)
	n, err := reader.Read(buffer)
	require.NoError(t, err)
	require.Equal(t, "ab", string(buffer[:n]))
	require.False(t, file.IsComplete())

	go func() {
		file.Grow(3)
		file.End(nil)
	}()
	rest, err := io.ReadAll(reader)
	require.NoError(t, err)
	require.Equal(t, "cde", string(rest))
	file.End(errors.New("too late"))
	require.True(t, file.IsComplete())
}

func TestAFileThatWasNotCompletedNeverEndsInEOF(t *testing.T) {
	failure := errors.New("the writer failed")
	for want, interrupt := range map[error]func(*growing.File, context.CancelFunc){
		failure:          func(file *growing.File, _ context.CancelFunc) { file.End(failure) },
		os.ErrClosed:     func(file *growing.File, _ context.CancelFunc) { _ = file.Close() },
		context.Canceled: func(_ *growing.File, cancel context.CancelFunc) { cancel() },
	} {
		file := begin(t)
		file.Grow(2)
		ctx, cancel := context.WithCancel(t.Context())
		go interrupt(file, cancel)
		_, err := io.ReadAll(file.Reader(ctx))
		require.ErrorIs(t, err, want)
		require.False(t, file.IsComplete())
	}
}
