package main

// This file has Go builds in the style of Docker's guide: one RUN, with the modules and the build cache in cache
// mounts.

import (
	"errors"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const goMounts = "--mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build"

// ageGoCache simulates the time between two commits. Go touches each cache entry that it uses if the entry is over an
// hour old.
const ageGoCache = "find /root/.cache/go-build -type f -mmin -60 -exec touch -d '2 hours ago' {} +"

func goWithProxy(base, modules string) string {
	return "FROM " + base + "\nENV GOPROXY=" + downloadsURL + "/" + modules + "/cache/cache/download GOSUMDB=off CGO_ENABLED=0\nWORKDIR /src\n"
}

// mounts builds the same program as the compile workload, after a one-line edit.
func (in *inputs) mounts() (measure.Workload, error) {
	base, err := in.goImage()
	if err := errors.Join(err, in.downloadModules()); err != nil {
		return measure.Workload{}, err
	}
	files, err := in.readAllOf("modules", "go.mod", "go.sum", "main.go")
	dockerfile := goWithProxy(base, "modules")
	for _, name := range slices.Sorted(maps.Keys(files)) {
		dockerfile += "COPY <<'EOF' " + name + "\n" + strings.Replace(files[name], "first line", "{line}", 1) + "EOF\n"
	}
	dockerfile += "RUN " + goMounts + " go build -o /app . && /app{between}"
	// Age the cache in a separate step, so that the compile step has the same command at every commit.
	between := "\nRUN " + goMounts + " " + ageGoCache
	return measure.Workload{Name: "mounts", Dockerfile: dockerfile, Between: between, Flags: in.flags, Answers: true}, err
}

// lastOfFiveCommits is the last of five consecutive commits that each change the binary. They are the latest such
// five in the first release.
const lastOfFiveCommits = "1fc675722de712f5776ae6deef83dde9ee35d652"

// historyOfCommits builds lazylayerd itself. It needs the checkout's history.
func (in *inputs) historyOfCommits() (measure.Workload, error) {
	base, err := in.goImage()
	if err != nil {
		return measure.Workload{}, err
	}
	w := measure.Workload{Name: "history-of-commits", Flags: in.flags}
	w.Dockerfile = goWithProxy(base, "commits") + "RUN --mount=target=. " + goMounts + " go build -o /lazylayerd ./cmd/lazylayerd && /lazylayerd --help > /dev/null && echo '{line}' && " + ageGoCache
	ancestors := []string{"~4", "~3", "~2", "~1", "~0"}
	for _, ancestor := range ancestors {
		w.Contexts = append(w.Contexts, filepath.Join(in.dir, "commits", "source"+ancestor))
	}
	return w, in.once("commits", func(dir string) error {
		log.Print("downloading the modules of five commits")
		for i, ancestor := range ancestors {
			const script = `mkdir -p "$2" && git archive "$1" | tar -x -C "$2" && cd "$2" && go list -deps ./cmd/lazylayerd`
			checkOut := exec.Command("bash", "-eo", "pipefail", "-c", script, "bash", lastOfFiveCommits+ancestor, w.Contexts[i])
			checkOut.Env = append(os.Environ(), "GOFLAGS=-modcacherw", "GOMODCACHE="+filepath.Join(dir, "cache"))
			if _, err := harness.Output(checkOut); err != nil {
				return err
			}
		}
		return nil
	})
}
