package main

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const goMod = `module example.com/app

go 1.25

require (
	cloud.google.com/go/containeranalysis v0.14.2
	cloud.google.com/go/grafeas v0.3.17
	cloud.google.com/go/kms v1.25.0
	github.com/Masterminds/sprig/v3 v3.3.0
	github.com/bmatcuk/doublestar/v4 v4.10.0
	github.com/cockroachdb/errors v1.12.0
	github.com/go-git/go-git/v5 v5.16.4
	github.com/sirupsen/logrus v1.9.4
	github.com/slack-go/slack v0.17.3
	github.com/spf13/cobra v1.10.2
	github.com/spf13/pflag v1.0.10
	github.com/spf13/viper v1.21.0
	github.com/stretchr/testify v1.11.1
	golang.org/x/crypto v0.47.0
	golang.org/x/oauth2 v0.34.0
	golang.org/x/sync v0.19.0
	google.golang.org/api v0.263.0
	google.golang.org/genproto v0.0.0-20260128011058-8636f8732409
	google.golang.org/grpc v1.78.0
	google.golang.org/protobuf v1.36.11
	gopkg.in/yaml.v3 v3.0.1
)
`

const goProgram = `package main

import (
	"fmt"

	"github.com/Masterminds/sprig/v3"
	git "github.com/go-git/go-git/v5"
	"github.com/sirupsen/logrus"
	"github.com/slack-go/slack"
	"github.com/spf13/cobra"
	"github.com/spf13/viper"
	"google.golang.org/grpc"
	"gopkg.in/yaml.v3"
)

func main() {
	used := []any{sprig.FuncMap(), git.PlainOpen, logrus.New(), slack.New(""), &cobra.Command{}, viper.New(), grpc.NewServer(), yaml.Marshal}
	fmt.Printf("answer %T\n", used[len(used)-2])
	fmt.Println("first line")
}
`

const modulesSteps = `
ENV GOPROXY=` + downloadsURL + `/modules/cache/cache/download GOSUMDB=off
RUN cat > go.mod <<'EOF'
` + goMod + `EOF
RUN GOPATH=/root/go go mod download
`

// compileSteps backdates Go's build cache, to simulate the time between two commits. Go then touches each entry that
// it uses, which copies the entry into the step's layer.
const compileSteps = `ENV GOPATH=/root/go CGO_ENABLED=0
RUN cat > main.go <<'EOF'
` + goProgram + `EOF
RUN go build -mod=mod -o /dev/null main.go && find /root/.cache/go-build -exec touch -d '2 hours ago' {} +
`

// readEverything checksums every file except Go's usage counters, which differ between caches.
const readEverything = `RUN echo "answer $(find / -xdev -type f -print0 | xargs -0 cksum | grep -v /go/telemetry/ | sort | cksum)" && echo '{line}'`

// onModules returns a workload that runs lastSteps on top of a Go image and its downloaded modules.
func (in *inputs) onModules(name, lastSteps string, answers bool) (measure.Workload, error) {
	base, err := in.goImage()
	return measure.Workload{
		Name:          name,
		Dockerfile:    "FROM " + base + " AS built" + modulesSteps + lastSteps,
		Flags:         in.flags,
		UnchangedRuns: 2,
		Answers:       answers,
	}, errors.Join(err, in.downloadModules())
}

// echo is a large cache hit, followed by a step that reads almost nothing.
func (in *inputs) echo() (measure.Workload, error) {
	return in.onModules("echo", "RUN echo '{line}'", false)
}

// echoTo is the echo workload, with its image sent to output.
func echoTo(output measure.Output) func(*inputs) (measure.Workload, error) {
	return func(in *inputs) (measure.Workload, error) {
		w, err := in.echo()
		w.Output = output
		return w, err
	}
}

// scanStep imitates an SBOM generator. From a separate image, it reads every file's attributes and first bytes, and
// the whole of each program. The names go through a pipe, because the children of busybox's xargs would move its read
// position in a regular file.
const scanStep = `
RUN --mount=from=built,target=/scan set -eo pipefail && cd /scan && \
    find . -type f ! -path '*/go/telemetry/*' | sort | tr '\n' '\0' > /files && \
    sum=$( (cat /files | xargs -0 stat -c '%n %f %s' && cat /files | xargs -0 head -c 3072 && \
    find . -type f -perm -100 | sort | tr '\n' '\0' | xargs -0 cat) | md5sum) && echo "answer $sum" && echo '{line}'`

func (in *inputs) scan() (measure.Workload, error) {
	scanner, scannerErr := in.busyboxImage()
	w, err := in.onModules("scan", "FROM "+scanner+scanStep, true)
	w.SharesCacheWith = "echo"
	return w, errors.Join(scannerErr, err)
}

// readAll reads every byte of every file.
func (in *inputs) readAll() (measure.Workload, error) {
	w, err := in.onModules("read-all", readEverything, true)
	w.SharesCacheWith = "echo"
	return w, err
}

// compile builds a program again after a one-line edit.
func (in *inputs) compile() (measure.Workload, error) {
	w, err := in.onModules("compile", compileSteps+"RUN sed -i 's/first line/{line}/' main.go && go build -o /app main.go && /app", true)
	w.UnchangedRuns += 2
	return w, err
}

// downloadModules downloads the Go modules, and stores them in the layout of a module proxy.
func (in *inputs) downloadModules() error {
	return in.once("modules", func(dir string) error {
		log.Print("downloading the Go modules")
		err := errors.Join(os.WriteFile(filepath.Join(dir, "go.mod"), []byte(goMod), 0o644), os.WriteFile(filepath.Join(dir, "main.go"), []byte(goProgram), 0o644))
		if err != nil {
			return err
		}
		download := exec.Command("sh", "-ec", "go mod download && go list -mod=mod -deps .")
		download.Dir, download.Env = dir, append(os.Environ(), "GOFLAGS=-modcacherw", "GOMODCACHE="+filepath.Join(dir, "cache"))
		_, err = harness.Output(download)
		return err
	})
}
