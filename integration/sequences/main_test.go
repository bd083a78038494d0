package sequences

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var host *harness.Host

func TestMain(m *testing.M) {
	var err error
	if host, err = harness.NewHost(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// onlyLoopback keeps a mistyped name from being looked up on Docker Hub. Go
// sends everything but loopback to the proxy, where nothing listens.
var onlyLoopback = []string{"HTTP_PROXY=127.0.0.1:1", "HTTPS_PROXY=127.0.0.1:1"}

func startRegistry(t *testing.T) *harness.Registry {
	registry, err := harness.StartRegistry(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, registry.Stop()) })
	return registry
}
