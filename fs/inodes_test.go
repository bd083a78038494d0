package fs

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestInodeNumbersAreUniqueAndUsedAgain(t *testing.T) {
	const count = 1 << 28 // more than any gap that other tests leave
	dir := t.TempDir()
	first, releaseFirst := reserveInodes(dir, count)
	second, releaseSecond := reserveInodes(dir, count)
	defer releaseSecond()
	require.GreaterOrEqual(t, second, first+count)

	releaseFirst()
	larger, releaseLarger := reserveInodes(dir, 2*count)
	defer releaseLarger()
	require.GreaterOrEqual(t, larger, second+count)
	again, releaseAgain := reserveInodes(dir, count)
	defer releaseAgain()
	require.LessOrEqual(t, again, first)
}
