package builds

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The label is frozen: state directories hold it.
func TestVersion1InPlaceOfGzipLabel(t *testing.T) {
	require.Equal(t, "lazylayer.in-place-of-gzip.v1", inPlaceOfGzipLabel)
}
