// Package cpus tells whether some cgroups use all the CPU that this process may use. Other cgroups' load does not count.
package cpus

import (
	"io/fs"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// busyShare is the share of the allowance from which none is spare. Even busy processes leave small gaps.
	busyShare = 0.93
	// window is the usual period of a quota.
	window = 100 * time.Millisecond
)

// Allowance compares the CPU time of some cgroups with the time that they may use. It is safe for concurrent use.
type Allowance struct {
	root  fs.FS
	cores float64
	// pause is the longest share of a window for which a quota stops busy processes. That time is not spare.
	pause float64
	// counters are the files whose sum is the time used. If there are none, there is always spare time.
	counters []string

	mu      sync.Mutex
	checked time.Time
	used    time.Duration
	spare   time.Duration
}

// Open reads the limits of this process's cgroup. root is the root filesystem, and cores is the size of the cpuset. The
// time of the cgroup named children counts too, once it exists.
func Open(root fs.FS, cores int, children string) *Allowance {
	a := &Allowance{root: root, cores: float64(cores)}
	for dir := ownCgroup(root, "cpu"); dir != "sys/fs"; dir = path.Dir(dir) {
		a.cores = min(a.cores, a.quotaOf(dir))
	}
	a.pause = 1 - a.cores/float64(cores)
	own, counter := ownCgroup(root, "cpuacct"), "cpu.stat"
	others := path.Join(mountPoint, children)
	if strings.HasPrefix(own, mountPoint+"/cpuacct") {
		others, counter = path.Join(mountPoint, "cpuacct", children), "cpuacct.usage"
	}
	a.counters = []string{path.Join(own, counter)}
	if !strings.HasPrefix(others+"/", own+"/") {
		a.counters = append(a.counters, path.Join(others, counter))
	}
	return a
}

const mountPoint = "sys/fs/cgroup"

// ownCgroup returns the directory of this process's cgroup: a controller's in version 1, and otherwise the only one.
func ownCgroup(root fs.FS, controller string) string {
	top, dir := mountPoint, mountPoint
	text, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(text)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, name, _ := strings.Cut(rest, ":")
		if slices.Contains(strings.Split(controllers, ","), controller) {
			top = path.Join(mountPoint, controller)
		} else if controllers != "" || top != mountPoint {
			continue
		}
		dir = path.Join(top, path.Clean("/"+name))
	}
	if _, err := fs.Stat(root, dir); err != nil { // a container can have its own cgroup mounted at the top
		return top
	}
	return dir
}

// quotaOf returns how many cores a cgroup's quota allows.
func (a *Allowance) quotaOf(dir string) float64 {
	fields := slices.Concat(a.fields(dir+"/cpu.max"), a.fields(dir+"/cpu.cfs_quota_us"), a.fields(dir+"/cpu.cfs_period_us"))
	if len(fields) == 2 {
		quota, _ := strconv.ParseFloat(fields[0], 64) // "max" and -1 mean none
		period, _ := strconv.ParseFloat(fields[1], 64)
		if quota > 0 && period > 0 {
			return quota / period
		}
	}
	return math.Inf(1)
}

func (a *Allowance) fields(name string) []string {
	text, _ := fs.ReadFile(a.root, name) // a missing file sets no limit, and counts nothing
	return strings.Fields(string(text))
}

func (a *Allowance) timeUsed() (total time.Duration) {
	for _, name := range a.counters {
		fields, unit := a.fields(name), time.Nanosecond
		if i := slices.Index(fields, "usage_usec"); i >= 0 {
			fields, unit = fields[i+1:], time.Microsecond
		}
		if len(fields) > 0 {
			count, _ := strconv.ParseInt(fields[0], 10, 64)
			total += time.Duration(count) * unit
		}
	}
	return total
}

// HasSpare reports whether the cgroups have lately left some of the allowance unused.
func (a *Allowance) HasSpare() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	now, used := time.Now(), a.timeUsed()
	if elapsed := now.Sub(a.checked); elapsed < time.Second {
		a.spare += time.Duration(busyShare*a.cores*float64(elapsed)) - (used - a.used)
	} else {
		a.spare = 0 // so long a time says little about now
	}
	share := func(part float64) time.Duration { return time.Duration(part * a.cores * float64(window)) }
	a.checked, a.used, a.spare = now, used, max(-share(1-busyShare+a.pause), min(a.spare, share(1-busyShare)))
	return a.spare >= 0
}
