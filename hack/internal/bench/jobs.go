package main

// This file has the workloads in which a cache must remember more than its last successful build.

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
)

const testStage = `FROM {base}
WORKDIR /usr/src/app
` + npmInstall + `
COPY . .
RUN node ` + serverSource + "\n"

var matrixPackages = []string{
	"typescript@5.8.2 eslint@8.57.1", "aws-sdk@2.1692.0 express@4.21.2", "@mui/material@5.17.1 date-fns@3.6.0", "core-js@3.41.0 rxjs@7.8.2",
}

// testJob installs some packages, and runs a source that changes with every build.
func (in *inputs) testJob(name, packages string) (measure.Workload, error) {
	base, baseErr := in.nodeImage()
	files, err := in.nodeProject(name, packages)
	checkout := func(line string) map[string]string { return withFile(files, serverSource, printing(line)) }
	dockerfile := strings.ReplaceAll(testStage, "{base}", base)
	return measure.Workload{Name: name, Dockerfile: dockerfile, Checkout: checkout, Flags: in.flags}, errors.Join(baseErr, err)
}

func withFile(files map[string]string, name, text string) map[string]string {
	files = maps.Clone(files)
	files[name] = text
	return files
}

// matrix has four jobs with different dependencies.
func (in *inputs) matrix() (w measure.Workload, _ error) {
	w.Name = "matrix"
	for i, packages := range matrixPackages {
		job, err := in.testJob(fmt.Sprint("job-packages-", i), packages)
		if err != nil {
			return w, err
		}
		w.Jobs = append(w.Jobs, job)
	}
	return w, nil
}

// retry has one job, whose first build installs its packages and then fails its test.
func (in *inputs) retry() (measure.Workload, error) {
	job, err := in.testJob(serverProject, serverPackages)
	job.FailingCheckout = func(line string) map[string]string {
		return withFile(job.Checkout(line), serverSource, "process.exit(1)")
	}
	return measure.Workload{Name: "retry", Jobs: []measure.Workload{job}}, err
}
