package main

import (
	"fmt"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// The scale workloads start from a layer of this size, and multiply either the files or the bytes by ten.
const (
	scaleFiles = 10_000
	scaleBytes = 100_000_000
)

const scaleSteps = `
RUN touch /cached
RUN echo "answer $(find /data -type f | xargs cat | wc -c)" && echo '{line}'
`

// scale reads all of one generated layer.
func scale(name string, files, bytes int) func(*inputs) (measure.Workload, error) {
	return func(in *inputs) (measure.Workload, error) {
		base, err := in.image(name, ocispec.ImageConfig{}, func(string) ([][]byte, error) {
			const filesPerDirectory = 100
			var entries []harness.TarEntry
			for i := range files {
				entries = append(entries, harness.File(fmt.Sprintf("data/%04d/%06d", i/filesPerDirectory, i), 0o644, harness.Content(uint64(i), bytes/files)))
			}
			busybox, err := harness.BusyboxLayer()
			return [][]byte{busybox, harness.Tar(entries...)}, err
		})
		return measure.Workload{Name: name, Dockerfile: "FROM " + base + scaleSteps, UnchangedRuns: 1, Answers: true}, err
	}
}
