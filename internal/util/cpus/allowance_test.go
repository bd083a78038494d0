package cpus_test

import (
	"fmt"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/util/cpus"
)

const (
	v1Groups = "3:cpuset:/\n2:cpu,cpuacct:/jobs/one\n0::/elsewhere\n"
	v2Stat   = "usage_usec %d\nuser_usec 1\n"
)

func TestSpareTimeFollowsTheQuotaAndTheCpusetAndNotTheHost(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		// counter is the file that shows the steps' time.
		counter, format string
		unit            time.Duration
		allowed         float64
	}{
		"a container with a quota": {
			map[string]string{"proc/self/cgroup": "0::/init\n", "init/cpu.max": "max 100000\n", "cpu.max": "150000 100000\n"},
			"buildkit/cpu.stat", v2Stat, time.Microsecond, 1.5,
		},
		"a rootless service with only a cpuset": {
			map[string]string{"proc/self/cgroup": "0::/user/daemon\n", "user/daemon/cpu.max": "max 100000\n"},
			"user/daemon/cpu.stat", v2Stat, time.Microsecond, 4,
		},
		"a container at the top of its namespace": {
			map[string]string{"proc/self/cgroup": "0::/\n", "cpu.max": "50000 100000\n"}, "cpu.stat", v2Stat, time.Microsecond, 0.5,
		},
		"version 1, with a quota above": {
			map[string]string{
				"proc/self/cgroup": v1Groups, "cpu/jobs/one/cpu.cfs_quota_us": "-1\n", "cpu/jobs/one/cpu.cfs_period_us": "100000\n",
				"cpu/jobs/cpu.cfs_quota_us": "100000\n", "cpu/jobs/cpu.cfs_period_us": "50000\n",
			},
			"cpuacct/jobs/one/cpuacct.usage", "%d\n", time.Nanosecond, 2,
		},
		"version 1, in a container": {
			map[string]string{"proc/self/cgroup": v1Groups, "cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"},
			"cpuacct/cpuacct.usage", "%d\n", time.Nanosecond, 1,
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			root := fstest.MapFS{}
			write := func(name, text string) {
				if name != "proc/self/cgroup" {
					name = "sys/fs/cgroup/" + name
				}
				root[name] = &fstest.MapFile{Data: []byte(text)}
			}
			for name, text := range c.files {
				write(name, text)
			}
			write(c.counter, fmt.Sprintf(c.format, 0))
			allowance := cpus.Open(root, 4, "/buildkit")
			var used, usedByHost time.Duration
			// The steps run on all four cores until they have had their share of 100 ms, as under a quota.
			spareChecksWhileUsing := func(cores float64) (count int) {
				const tick, ticksInPeriod = 5 * time.Millisecond, 20
				var left time.Duration
				for i := range 30 * ticksInPeriod {
					if i%ticksInPeriod == 0 {
						left = time.Duration(cores * float64(ticksInPeriod*tick))
					}
					time.Sleep(tick)
					used, left, usedByHost = used+min(left, 4*tick), max(left-4*tick, 0), usedByHost+64*tick
					write("cpu.stat", fmt.Sprintf(v2Stat, usedByHost.Microseconds()))
					write(c.counter, fmt.Sprintf(c.format, used/c.unit))
					if allowance.HasSpare() && i >= 20*ticksInPeriod {
						count++
					}
				}
				return count
			}
			require.NotZero(t, spareChecksWhileUsing(0.5*c.allowed), name)
			require.Zero(t, spareChecksWhileUsing(c.allowed), name)
			require.NotZero(t, spareChecksWhileUsing(0.5*c.allowed), name)
		})
	}
}

func TestThereIsSpareTimeWithoutCgroups(t *testing.T) {
	allowance := cpus.Open(fstest.MapFS{}, 1, "/buildkit")
	for range 2 {
		require.True(t, allowance.HasSpare())
	}
}
