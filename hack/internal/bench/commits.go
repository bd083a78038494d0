package main

// This file has the workloads in which a commit writes a layer, copies between stages or has no cache yet.

import (
	"errors"
	"fmt"
	"log"
	"os/exec"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// packageSet is a node_modules that is served as one tar.
type packageSet struct {
	name, packages string
	minFiles       int
}

var (
	fivePackages = packageSet{"five-packages", "core-js@3.41.0 date-fns@3.6.0 lodash@4.17.21 ramda@0.30.1 rxjs@7.8.2", 12_000}
	appPackages  = packageSet{"app-packages", fivePackages.packages + " @ant-design/icons@5.6.1 @heroicons/react@2.2.0 eslint@8.57.1 express@4.21.2", 25_000}
)

func (p packageSet) download(dir string) error {
	log.Print("downloading the npm packages")
	download := exec.Command("sh", "-exc", fmt.Sprintf("npm install --prefix . --before %s --cache cache --ignore-scripts --no-audit --no-fund %s\n"+
		"test $(find node_modules -type f | wc -l) -ge %d\ntar -cf modules.tar node_modules\nrm -r cache node_modules", packagesBefore, p.packages, p.minFiles))
	download.Dir = dir
	_, err := harness.Output(download)
	return err
}

// onPackages returns a workload that runs lastSteps after a stage, deps, that has installed the packages in /app. In
// lastSteps, {base} stands for the base image.
func (in *inputs) onPackages(name string, p packageSet, base, lastSteps string) (measure.Workload, error) {
	install := "FROM {base} AS deps\nWORKDIR /app\nRUN http_proxy=$HTTP_PROXY wget -q -O - " + downloadsURL + "/" + p.name + "/modules.tar | tar -x -o\n"
	return measure.Workload{Name: name, Dockerfile: strings.ReplaceAll(install+lastSteps, "{base}", base), Flags: in.flags, UnchangedRuns: 1}, in.once(p.name, p.download)
}

// stages copies a cached stage's node_modules, after an earlier step of the last stage has changed.
func (in *inputs) stages() (measure.Workload, error) {
	base, baseErr := in.nodeImage()
	w, err := in.onPackages("stages", appPackages, base, "FROM {base}\nWORKDIR /app\nRUN echo '{line}'\nCOPY --from=deps /app /app")
	return w, errors.Join(baseErr, err)
}

// chown makes overlayfs copy up every file of a cached node_modules.
func (in *inputs) chown() (measure.Workload, error) {
	base, baseErr := in.busyboxImage()
	w, err := in.onPackages("chown", appPackages, base, "RUN chown -R 1:1 /app && echo '{line}'")
	return w, errors.Join(baseErr, err)
}

// exportPackages has one large layer, of small files.
func (in *inputs) exportPackages() (measure.Workload, error) {
	base, baseErr := in.busyboxImage()
	w, err := in.onPackages("export-packages", fivePackages, base, "RUN echo '{line}'")
	return w, errors.Join(baseErr, err)
}

// exportLayers has many tiny layers.
func (in *inputs) exportLayers() (measure.Workload, error) {
	base, err := in.busyboxImage()
	w := measure.Workload{Name: "export-layers", Dockerfile: "FROM " + base + "\n"}
	for i := range 130 {
		w.Dockerfile += fmt.Sprintf("RUN echo %d > /%[1]d\n", i)
	}
	w.Dockerfile += "RUN echo '{line}'"
	return w, err
}

// newDeps downloads echo's modules again.
func (in *inputs) newDeps() (measure.Workload, error) {
	w, err := in.echo()
	w.Dockerfile = strings.Replace(w.Dockerfile, "go mod download\nRUN ", "go mod download && ", 1)
	w.Name, w.UnchangedRuns = "new-deps", 1
	return w, err
}

func (in *inputs) busyboxImage() (string, error) {
	return in.image("busybox", ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, func(string) ([][]byte, error) {
		busybox, err := harness.BusyboxLayer()
		return [][]byte{busybox}, err
	})
}
