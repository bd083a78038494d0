package storedmount

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/fs/writable"
)

func TestEarlierTimesKeepTheirOrder(t *testing.T) {
	const second = int64(time.Second)
	for seed := range uint64(300) {
		random, files := rand.New(rand.NewPCG(seed, 0)), map[string]*writable.Inode{}
		for i := range 20 {
			modified := time.Unix(random.Int64N(40), random.Int64N(3)*second/3)
			files[fmt.Sprint(i)] = &writable.Inode{Modified: writable.TimeOf(modified)}
		}
		before := 1 + random.Int64N(45)
		times := must(earlierTimes(files, before))(t)
		for a := range times {
			require.True(t, 0 <= times[a] && times[a] <= a && times[a] < before*second, "seed %d", seed)
			for b := range times {
				require.Equal(t, cmp.Compare(a, b), cmp.Compare(times[a], times[b]), "seed %d", seed)
				if before > int64(len(files)) {
					require.Equal(t, cmp.Compare(a/second, b/second), cmp.Compare(times[a]/second, times[b]/second), "seed %d", seed)
				}
			}
		}
		_, err := earlierTimes(files, 0)
		require.ErrorIs(t, err, ErrTooOld)
	}
}

func TestBackdatingChangesOnlyWhatEarlierBuildsWrote(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	dates := map[string]time.Time{
		"old": time.Unix(500, 0), "newer": time.Unix(2000, 7), ninjaLog: time.Unix(2000, 0), "wrong clock": now.Add(time.Hour),
		"marker": now.AddDate(10, 0, 0), "own": now.Add(-time.Minute),
	}
	for name, date := range dates {
		require.NoError(t, os.WriteFile(dir+"/"+name, []byte(name), 0o644))
		require.NoError(t, os.Chtimes(dir+"/"+name, date, date))
	}
	tree, since := must(Scan(t.Context(), dir))(t), now.Add(-time.Hour)
	require.Equal(t, dates["wrong clock"].Unix(), tree.Newest(since))
	require.NoError(t, tree.Backdate(since, 1000, nil))

	require.NoFileExists(t, dir+"/"+ninjaLog)
	for name, want := range map[string]int64{"old": 500, "newer": 998, "wrong clock": 999, "marker": dates["marker"].Unix(), "own": dates["own"].Unix()} {
		require.Equal(t, want, must(os.Stat(dir+"/"+name))(t).ModTime().Unix(), name)
	}
}
