// Package summary says what one build asked of its layers, for a builder that has
// exited before anyone can ask for its status.
//
// It takes the difference in a ledger that all builds share, so those that overlap count each other's costs.
package summary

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

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
)

// Summary is one build's. A layer that builds use at the same time counts for each.
type Summary struct {
	// Ref is the build's ID in BuildKit's history.
	Ref       string             `json:"ref"`
	Started   time.Time          `json:"started"`
	Seconds   float64            `json:"seconds"`
	Succeeded bool               `json:"succeeded"`
	Lazy      bool               `json:"lazy"`
	Ways      map[ledger.Way]int `json:"ways"`
	Total     ledger.Cost        `json:"total"`
	Fallbacks []string           `json:"fallbacks"`
	Layers    []ledger.Layer     `json:"layers"`
}

// Begin notes what layers have cost so far, and returns what sums the build up at its end.
func Begin(account *ledger.Ledger, build *builds.Build, ref string) (end func(ctx context.Context, succeeded bool) Summary) {
	before := account.Costs()
	return func(ctx context.Context, succeeded bool) Summary {
		report := account.Report(ctx)
		s := Summary{
			Ref: ref, Started: build.Start.UTC(), Seconds: time.Since(build.Start).Seconds(), Succeeded: succeeded, Lazy: report.Lazy,
			Ways: map[ledger.Way]int{}, Fallbacks: []string{}, Layers: []ledger.Layer{},
		}
		if !report.Lazy {
			s.fellBack("lazy layers are off: " + report.Reason)
		}
		for _, miss := range build.Misses() {
			s.fellBack(miss)
		}
		accounts := map[digest.Digest]ledger.Layer{}
		for _, layer := range report.Layers {
			accounts[layer.Digest] = layer
		}
		for _, used := range build.Layers() {
			if layer, ok := accounts[used.Digest]; ok {
				layer.Size, layer.Cost = max(layer.Size, used.Size), layer.Since(before[used.Digest])
				s.add(layer)
			}
		}
		return s
	}
}

func (s *Summary) add(layer ledger.Layer) {
	if layer.Way == ledger.Unused && layer.Cost == (ledger.Cost{}) {
		return
	}
	s.Layers, s.Total = append(s.Layers, layer), s.Total.Plus(layer.Cost)
	s.Ways[layer.Way]++
	if s.Lazy && (layer.Way == ledger.Streamed || layer.Way == ledger.Extracted) {
		s.fellBack(fmt.Sprintf("%s: %s", layer.Way, layer.Reason))
	}
	if layer.DownloadedWhole != "" && layer.Requests > 0 {
		s.fellBack("downloaded whole: " + layer.DownloadedWhole)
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
		strings.Join(ways, ", "), units.HumanSize(float64(s.Total.Bytes)), s.Total.Requests, s.Total.WaitedSeconds)
	return strings.Join(append([]string{line}, s.Fallbacks...), "; ")
}

// JSON is one line, without its end.
func (s Summary) JSON() []byte {
	text, _ := json.Marshal(s) // nothing in it can fail
	return text
}

// Append opens the file anew each time, so that it can be moved away between builds.
func Append(path string, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	return errors.Join(err, file.Close())
}
