package builds

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The label is frozen: state directories hold it.
func TestVersion1OfTheLabelOnBlobsThatStockWouldGzip(t *testing.T) {
	require.Equal(t, "lazylayer.in-place-of-gzip.v1", stockWouldGzipLabel)
}
