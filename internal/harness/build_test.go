package harness

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAStatusIsFoundHoweverLongItTook(t *testing.T) {
	build := Build{Progress: "#1 mounted\n#1 mounted done\n#2 mounted 0.0s done\n#3 mounted 12.5s done\n#4 mounted, 1 streamed done\n"}
	require.Equal(t, 3, build.TimesDone("mounted"))
}
