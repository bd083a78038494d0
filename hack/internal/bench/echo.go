package main

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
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

// The module server's port changes from run to run. It is reached as an HTTP
// proxy, because BuildKit keeps that argument out of cache keys.
const echoDockerfile = `FROM %s
ENV GOPROXY=http://modules.invalid GOSUMDB=off
RUN cat > go.mod <<'EOF'
%sEOF
RUN GOPATH=/root/go go mod download
RUN echo '%s'
`

// echoWorkload is a large cache hit, followed by a step that reads almost nothing.
func echoWorkload(lab *measure.Lab, base, dir string) (_ measure.Workload, stop func(), err error) {
	modules, err := downloadModules(filepath.Join(dir, "modules"))
	if err != nil {
		return measure.Workload{}, nil, err
	}
	server := httptest.NewServer(http.FileServer(http.Dir(modules)))
	proxy, err := lab.Link.Relay(server.Listener.Addr().String())
	if err != nil {
		server.Close()
		return measure.Workload{}, nil, err
	}
	return measure.Workload{
		Dockerfile:    func(line string) string { return fmt.Sprintf(echoDockerfile, base, goMod, line) },
		Flags:         []string{"--opt", "build-arg:HTTP_PROXY=http://" + proxy},
		UnchangedRuns: 2,
	}, server.Close, nil
}

// downloadModules returns a directory in the layout of a module proxy.
func downloadModules(dir string) (string, error) {
	log.Print("downloading the workload's modules")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(goMod), 0o644); err != nil {
		return "", err
	}
	download := exec.Command("go", "mod", "download", "-modcacherw")
	download.Dir, download.Env = dir, append(os.Environ(), "GOMODCACHE="+filepath.Join(dir, "cache"))
	_, err := harness.Output(download)
	return filepath.Join(dir, "cache", "cache", "download"), err
}
