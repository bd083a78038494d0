package sequences

import (
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"testing"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var host *harness.Host

func TestMain(m *testing.M) {
	var err error
	if host, err = harness.NewHost(); err == nil {
		err = harness.SkipSyncs()
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	debug.SetGCPercent(400)
	logrus.SetOutput(io.Discard) // BuildKit's client warns about each type=local cache
	os.Exit(m.Run())
}

// onlyLoopback keeps a mistyped name from being looked up on Docker Hub. Go
// sends everything but loopback to the proxy, where nothing listens.
var onlyLoopback = []string{"HTTP_PROXY=127.0.0.1:1", "HTTPS_PROXY=127.0.0.1:1"}

// collectRarely saves the time that Go spends on collecting a small heap.
const collectRarely = "GOGC=800"

func startRegistry(t *testing.T) *harness.Registry {
	registry, err := harness.StartRegistry(t.TempDir(), collectRarely)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, registry.Stop()) })
	return registry
}
