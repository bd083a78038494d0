package measure

import (
	"crypto/rand"
	"log"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// untimed returns the workload as it is built before a timed build.
func (w Workload) untimed() Workload {
	w.Dockerfile = strings.ReplaceAll(w.Dockerfile, "{between}", w.Between)
	w.Output = nil
	return w
}

// MountBytes is the size of a cache's mounts, without the blobs that another cache has too.
func MountBytes(cache, except harness.Manifest) (total int64) {
	seen := map[digest.Digest]bool{}
	for _, blob := range except.Layers {
		seen[blob.Digest] = true
	}
	for _, blob := range cache.Layers {
		if !seen[blob.Digest] && blob.Annotations["io.github.lazylayer.cache-mount"] != "" {
			seen[blob.Digest], total = true, total+blob.Size
		}
	}
	return total
}

// TimeSeries builds each of the workload's contexts, on one cache for each contender, and adds up all builds but the first.
// The contenders take turns at each, since the machine's speed drifts within minutes.
func (l *Lab) TimeSeries(contenders []Contender, w Workload) (totals []Sample, err error) {
	contenders, totals = slices.Clone(contenders), make([]Sample, len(contenders))
	for i, c := range contenders {
		if contenders[i].Cache += "-" + strings.ToLower(rand.Text()); c.Warm {
			if l.warmDirs[c.Name], err = l.Host.TempDir(); err != nil {
				return nil, err
			}
		}
	}
	for commit, context := range w.Contexts {
		for turn := range contenders {
			i := (commit + turn) % len(contenders)
			c := contenders[i]
			sample, err := l.Build(c, w, slices.Concat(harness.CacheFlags(l.Ref(c, w, workingTag), c.Export), []string{"--local", "context=" + context})...)
			if err != nil {
				return nil, err
			}
			log.Printf("%s: commit %d took %.1f s, fetched %.0f MB and sent %.0f MB",
				c.Name, commit+1, sample.Build.Seconds(), float64(sample.Traffic.BytesDown)/1e6, float64(sample.Traffic.BytesUp)/1e6)
			if commit > 0 {
				totals[i].add(sample)
			}
			if totals[i].Cache, err = l.Registry.Manifest(repository(c, w), workingTag); err != nil {
				return nil, err
			}
		}
	}
	return totals, l.ForgetWarmStates()
}

func (s *Sample) add(more Sample) {
	s.Build, s.Start, s.Exit, s.CPU, s.PeakMemory = s.Build+more.Build, s.Start+more.Start, s.Exit+more.Exit, s.CPU+more.CPU, max(s.PeakMemory, more.PeakMemory)
	s.Traffic.BytesDown, s.Traffic.BytesUp = s.Traffic.BytesDown+more.Traffic.BytesDown, s.Traffic.BytesUp+more.Traffic.BytesUp
	s.Progress, s.StepsRun = s.Progress+more.Progress, s.StepsRun+more.StepsRun
	s.Traffic.Requests = append(s.Traffic.Requests, more.Traffic.Requests...)
}
