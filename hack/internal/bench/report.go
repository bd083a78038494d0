package main

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

type report struct {
	Cores   int      `json:"cores"`
	Runs    int      `json:"runs"`
	Results []result `json:"results"`
	Targets []target `json:"targets"`
}

// result holds one contender's figures. They are medians, unless a field's name says otherwise.
type result struct {
	Workload  string `json:"workload"`
	Link      string `json:"link"`
	Contender string `json:"contender"`

	Seconds    float64   `json:"seconds"`
	AllSeconds []float64 `json:"allSeconds"` // ascending
	// StepsSeconds is the duration of the build that precedes a timed export.
	StepsSeconds float64 `json:"stepsSeconds,omitempty"`
	StartSeconds float64 `json:"daemonStartSeconds"`
	ExitSeconds  float64 `json:"daemonExitSeconds"`
	CPUSeconds   float64 `json:"cpuSeconds"`
	PeakMemory   float64 `json:"peakMemoryBytes"`
	BytesDown    float64 `json:"bytesDown"`
	BytesUp      float64 `json:"bytesUp"`
	Requests     float64 `json:"requests"`
	StepsRun     float64 `json:"stepsRun"`

	// These two are set only for the export of a build record.
	ContentReads float64 `json:"contentReads,omitempty"`
	RecordBlobs  int     `json:"recordBlobs,omitempty"`

	// MountBytes is the cache mounts' share of CacheBytes, and SentOfMounts is their share of BytesUp.
	MountBytes   int64   `json:"mountBytes,omitempty"`
	SentOfMounts float64 `json:"sentOfMountsBytes,omitempty"`

	CacheBytes        int64 `json:"cacheBytes"`
	LargestLayerBytes int64 `json:"largestLayerBytes"`
	CacheLayers       int   `json:"cacheLayers"`
	LayersResent      int   `json:"layersUploadedAgainInAllRuns"`
	MostForOneBlob    int   `json:"mostRequestsForOneLayer"`
}

func newReport(runs int) *report { return &report{Cores: runtime.NumCPU(), Runs: runs} }

func (r *report) add(s scenario, link string, samples map[string][]measure.Sample) {
	for _, contender := range s.all() {
		if own := samples[contender.Name]; len(own) > 0 {
			summary := summarize(own)
			summary.Workload, summary.Link, summary.Contender = s.name, link, contender.Name
			r.Results = append(r.Results, summary)
		}
	}
	j := &judge{r, s.name, link}
	s.targets(j)
	j.resources(s.all())
}

func (r *report) find(workload, link, contender string) (result, bool) {
	for _, x := range r.Results {
		if x.Workload == workload && x.Link == link && x.Contender == contender {
			return x, true
		}
	}
	return result{}, false
}

func summarize(samples []measure.Sample) result {
	sorted := func(value func(measure.Sample) float64) (values []float64) {
		for _, sample := range samples {
			values = append(values, value(sample))
		}
		slices.Sort(values)
		return values
	}
	median := func(value func(measure.Sample) float64) float64 {
		values := sorted(value)
		return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
	}
	wall := func(s measure.Sample) float64 { return s.Build.Seconds() }
	summary := result{
		Seconds:      median(wall),
		AllSeconds:   sorted(wall),
		StepsSeconds: median(func(s measure.Sample) float64 { return s.Steps.Seconds() }),
		StartSeconds: median(func(s measure.Sample) float64 { return s.Start.Seconds() }),
		ExitSeconds:  median(func(s measure.Sample) float64 { return s.Exit.Seconds() }),
		CPUSeconds:   median(func(s measure.Sample) float64 { return s.CPU.Seconds() }),
		PeakMemory:   median(func(s measure.Sample) float64 { return float64(s.PeakMemory) }),
		BytesDown:    median(func(s measure.Sample) float64 { return float64(s.Traffic.BytesDown) }),
		BytesUp:      median(func(s measure.Sample) float64 { return float64(s.Traffic.BytesUp) }),
		Requests:     median(func(s measure.Sample) float64 { return float64(len(s.Traffic.Requests)) }),
		StepsRun:     median(func(s measure.Sample) float64 { return float64(s.StepsRun) }),
		ContentReads: median(func(s measure.Sample) float64 { return float64(s.Traffic.ContentReads()) }),
		RecordBlobs:  samples[0].RecordBlobs,
		CacheBytes:   measure.CacheSize(samples[0].Cache),
		MountBytes:   measure.MountBytes(samples[0].Cache, harness.Manifest{}),
		SentOfMounts: median(func(s measure.Sample) float64 { return float64(s.SentOfMounts) }),
		CacheLayers:  len(samples[0].Cache.Layers),
	}
	for _, sample := range samples {
		for _, layer := range sample.Cache.Layers {
			summary.LargestLayerBytes = max(summary.LargestLayerBytes, layer.Size)
			requests := 0
			for _, request := range sample.Traffic.Requests {
				if strings.Contains(request.URI, layer.Digest.Encoded()) {
					requests++
					if request.Method == http.MethodPut {
						summary.LayersResent++
					}
				}
			}
			summary.MostForOneBlob = max(summary.MostForOneBlob, requests)
		}
	}
	return summary
}

func (r *report) print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "Medians over %d rounds on %d cores.\n\n", r.Runs, r.Cores)
	fmt.Fprintln(table, "workload\tlink\tcontender\tbuilds\tbuild s\trange s\tstart s\texit s\tCPU s\tpeak MiB\tdown MB\tup MB\trequests\tcache MB")
	for _, x := range r.Results {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%.3f\t%.3f-%.3f\t%.3f\t%.3f\t%.2f\t%.0f\t%.2f\t%.3f\t%.0f\t%.0f\n",
			x.Workload, x.Link, x.Contender, len(x.AllSeconds), x.Seconds, x.AllSeconds[0], x.AllSeconds[len(x.AllSeconds)-1], x.StartSeconds, x.ExitSeconds,
			x.CPUSeconds, x.PeakMemory/(1<<20), x.BytesDown/1e6, x.BytesUp/1e6, x.Requests, float64(x.CacheBytes)/1e6)
	}
	fmt.Fprintln(table, "\nworkload\tlink\twhat\tmeasured\ttarget\t")
	for _, t := range r.Targets {
		verdict := "MISSED"
		if t.Met {
			verdict = "met"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%.3g\t%s %g\t%s\n", t.Workload, t.Link, t.Name, t.Measured, t.Relation, t.Limit, verdict)
	}
	return table.Flush()
}
