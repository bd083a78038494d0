package storedmount

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// These keys must never change, because existing tables contain them.
func TestVersion1OfAMountsWriters(t *testing.T) {
	for text, count := range map[string]int{`{}`: 2, `{"writers":[]}`: 0, `{"writers":["a","c"],"job":"j","commands":[18446744073709551615]}`: 1} {
		var stored Stored
		require.NoError(t, json.Unmarshal([]byte(text), &stored))
		require.Equal(t, count, stored.Writers.Count("a", "b"), text)
		written, err := json.Marshal(stored)
		require.NoError(t, err)
		require.Contains(t, string(written), text[1:])
	}
}

func TestACopyCoversOnlyAnEarlierOneWhoseWritesItHas(t *testing.T) {
	copyAt := func(second int64, writers Writers) Stored {
		return Stored{Used: time.Unix(second, 0), Writers: writers}
	}
	later := copyAt(2, Writers{"a"}.With("b"))
	require.True(t, later.Covers(copyAt(1, Writers{"a"})))
	require.False(t, later.Covers(copyAt(3, Writers{"a"})))
	require.False(t, later.Covers(copyAt(1, Writers{"a", "c"})))
	require.False(t, later.Covers(copyAt(1, nil)))
	require.False(t, copyAt(2, nil).Covers(copyAt(1, Writers{})))
}
