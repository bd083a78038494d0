package measure

import (
	"crypto/rand"
	"log"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// untimed returns the workload as it is built before a timed build.
func (w Workload) untimed() Workload {
	w.Dockerfile = strings.ReplaceAll(w.Dockerfile, "{between}", w.Between)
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

// TimeSeries builds each of the workload's contexts in turn, on one cache, and adds up all builds but the first.
func (l *Lab) TimeSeries(c Contender, w Workload, _ time.Duration) (total Sample, err error) {
	if c.Cache += "-" + strings.ToLower(rand.Text()); c.Warm {
		if l.warmDirs[c.Name], err = l.Host.TempDir(); err != nil {
			return total, err
		}
	}
	for i, context := range w.Contexts {
		sample, err := l.Build(c, w, slices.Concat(harness.CacheFlags(l.Ref(c, w, workingTag), c.Export), []string{"--local", "context=" + context})...)
		if err != nil {
			return total, err
		}
		log.Printf("%s: commit %d took %.1f s, fetched %.0f MB and sent %.0f MB", c.Name, i+1, sample.Build.Seconds(), float64(sample.Traffic.BytesDown)/1e6, float64(sample.Traffic.BytesUp)/1e6)
		if i > 0 {
			total.add(sample)
		}
	}
	if total.Cache, err = l.Registry.Manifest(repository(c, w), workingTag); err != nil {
		return total, err
	}
	return total, l.ForgetWarmStates()
}

func (s *Sample) add(more Sample) {
	s.Build, s.Start, s.Exit, s.CPU, s.PeakMemory = s.Build+more.Build, s.Start+more.Start, s.Exit+more.Exit, s.CPU+more.CPU, max(s.PeakMemory, more.PeakMemory)
	s.Traffic.BytesDown, s.Traffic.BytesUp = s.Traffic.BytesDown+more.Traffic.BytesDown, s.Traffic.BytesUp+more.Traffic.BytesUp
	s.Progress += more.Progress
	s.Traffic.Requests = append(s.Traffic.Requests, more.Traffic.Requests...)
}
