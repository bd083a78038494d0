package account

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Summary describes how one build used its layers. It is useful when the daemon exits before anyone can ask for its
// status. A layer that several builds use at the same time counts for each of them.
type Summary struct {
	// Ref is the build's ID in BuildKit's history.
	Ref       string              `json:"ref"`
	Started   time.Time           `json:"started"`
	Seconds   float64             `json:"seconds"`
	Succeeded bool                `json:"succeeded"`
	Lazy      bool                `json:"lazy"`
	Ways      map[layer.State]int `json:"ways"`
	Total     layer.Cost          `json:"total"`
	Fallbacks []string            `json:"fallbacks"`
	Layers    []layer.Status      `json:"layers"`
	// CacheMounts is omitted if the build neither imports nor exports cache mounts.
	CacheMounts []CacheMount `json:"cacheMounts,omitempty"`
	// Steps has the RUN steps and the file operations, in the order in which they started.
	Steps []Step `json:"steps"`
	// ExportSeconds is how long outputs and cache exports took, and SentBytes what they sent over HTTP.
	ExportSeconds float64 `json:"exportSeconds"`
	SentBytes     int64   `json:"sentBytes"`
}

// Result says what happened to a step.
type Result string

// The results.
const (
	Cached    Result = "cached"
	Ran       Result = "ran"
	Failed    Result = "failed"
	Cancelled Result = "cancelled"
)

// Step is one step of a build. Its cost is what it fetched and waited for while it ran.
type Step struct {
	// Name is the Dockerfile's instruction with no argument expanded. It is empty for other frontends.
	Name    string  `json:"name"`
	Result  Result  `json:"result"`
	Seconds float64 `json:"seconds"`
	layer.Cost
	// Cause says why the step was not cached. It is set only if the build's progress also shows a cause for the step.
	Cause string `json:"cause,omitempty"`
}

// CacheMount describes how one build used a RUN --mount=type=cache. Its cost covers the mount's downloads.
type CacheMount struct {
	ID string `json:"id"`
	// From names the cache that the mount was restored from or carried over from.
	From  string      `json:"from,omitempty"`
	Way   layer.State `json:"way"`
	Files int         `json:"files"`
	Size  int64       `json:"size"`
	layer.Cost
	Exported  bool  `json:"exported"`
	SentBytes int64 `json:"sentBytes"`
}

// Build is what a summary needs to know about a finished build.
type Build struct {
	Ref       string
	Started   time.Time
	Succeeded bool
	// Layers are the layers that the build got from its images and caches.
	Layers []ocispec.Descriptor
	// Misses say why cache hits could not be used.
	Misses      []string
	CacheMounts []CacheMount
	// Warnings describe problems with the cache mounts, and any other warnings of the build.
	Warnings []string
}

// BeginSummary records the layers' current costs, and returns a function that summarizes a build when it ends. That
// function computes the difference in a table that all builds share, so overlapping builds include each other's costs.
func BeginSummary(table *layer.Table) (end func(context.Context, Build) Summary) {
	before := table.Costs()
	return func(ctx context.Context, build Build) Summary {
		report := table.Report(ctx)
		s := Summary{
			Ref: build.Ref, Started: build.Started.UTC(), Seconds: time.Since(build.Started).Seconds(),
			Succeeded: build.Succeeded, Lazy: report.Lazy,
			Ways: map[layer.State]int{}, Fallbacks: []string{}, Layers: []layer.Status{}, Steps: []Step{},
		}
		if !report.Lazy {
			s.fellBack("lazy layers are off: " + report.Reason)
		}
		for _, miss := range slices.Concat(build.Misses, build.Warnings) {
			s.fellBack(miss)
		}
		for _, mount := range build.CacheMounts {
			s.CacheMounts, s.Total = append(s.CacheMounts, mount), s.Total.Plus(mount.Cost)
		}
		byBlob := map[digest.Digest]layer.Status{}
		for _, l := range report.Layers {
			byBlob[l.Digest] = l
		}
		for _, used := range build.Layers {
			if l, ok := byBlob[used.Digest]; ok {
				l.Size, l.Cost = max(l.Size, used.Size), l.Since(before[used.Digest])
				s.add(l)
			}
		}
		return s
	}
}

func (s *Summary) add(l layer.Status) {
	if l.State == layer.Unused && l.Cost == (layer.Cost{}) {
		return
	}
	s.Layers, s.Total = append(s.Layers, l), s.Total.Plus(l.Cost)
	s.Ways[l.State]++
	if s.Lazy && (l.State == layer.Streamed || l.State == layer.Extracted) {
		s.fellBack(fmt.Sprintf("%s: %s", l.State, l.Reason))
	}
	if l.DownloadedWhole != "" && l.Requests > 0 {
		s.fellBack("downloaded whole: " + l.DownloadedWhole)
	}
}

func (s *Summary) fellBack(reason string) {
	if !slices.Contains(s.Fallbacks, reason) {
		s.Fallbacks = append(s.Fallbacks, reason)
	}
}

// String is the line for the log.
func (s Summary) String() string {
	var ways []string
	for _, way := range slices.Sorted(maps.Keys(s.Ways)) {
		ways = append(ways, fmt.Sprintf("%d %s", s.Ways[way], way))
	}
	if len(ways) == 0 {
		ways = []string{"none"}
	}
	line := fmt.Sprintf("build summary: layers: %s; fetched %s in %d requests; waited %.2f s",
		strings.Join(ways, ", "), size(s.Total.Bytes), s.Total.Requests, s.Total.WaitedSeconds)
	for _, m := range s.CacheMounts {
		line += fmt.Sprintf("; cache mount %.200q: %s, %s, fetched %s, sent %s",
			m.ID, m.Way, size(m.Size), size(m.Bytes), size(m.SentBytes))
	}
	return strings.Join(append([]string{line}, s.Fallbacks...), "; ")
}

func size(bytes int64) string { return units.HumanSize(float64(bytes)) }

// JSON returns the summary as one line, without a trailing newline.
func (s Summary) JSON() []byte {
	text, _ := json.Marshal(s) // these types always marshal
	return text
}

// AppendToFile opens the file anew each time, so that it can be moved away between builds.
func AppendToFile(path string, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Close())
}
