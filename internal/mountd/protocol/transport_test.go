package protocol

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

func TestAFaultArrivesBeforeOrAfterTheFirstByte(t *testing.T) {
	dir, err := os.Open(t.TempDir())
	require.NoError(t, err)
	defer dir.Close()
	listener, err := sockets.ListenIn(dir, ServerSocket)
	require.NoError(t, err)
	const echo Stream[string] = "/echo"
	mux := http.NewServeMux()
	echo.Handle(mux, func(_ context.Context, text string, w io.Writer) error {
		if text != "" {
			_, _ = io.WriteString(w, text)
		}
		return &layer.Error{Fault: layer.Corrupt, Err: errors.New("it is damaged")}
	})
	server := NewServer(mux)
	defer server.Close()
	go func() { _ = server.Serve(listener) }()

	peer := Dial(dir, ServerSocket)
	_, err = echo.Call(t.Context(), peer, "")
	require.Equal(t, layer.Corrupt, layer.FaultOf(err))
	require.Equal(t, layer.Corrupt, layer.FaultOf(Action[string](echo).Call(t.Context(), peer, "")))

	body, err := echo.Call(t.Context(), peer, "a start")
	require.NoError(t, err)
	defer body.Close()
	start, err := io.ReadAll(body)
	require.Equal(t, "a start", string(start))
	require.Equal(t, layer.Corrupt, layer.FaultOf(err))
}
