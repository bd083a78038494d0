package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// functions are in each base image. fill writes 64 random files with their checksums, and whole checks them. An empty
// script would pass silently, so each check also looks for a line that it prints.
const functions = `set -e
fill() ( mkdir $1; cd $1; head -c 32768 /dev/urandom | tee $(seq 11 73) > 10; for f in ??; do echo $f >> $f; done; md5sum ?? > sums )
whole() { (cd $1; [ $(ls | wc -l) = 65 ] && [ $(wc -l < sums) = 64 ] && md5sum -sc sums) || { echo "$1 is torn"; exit 1; }; }
`

const (
	chunkedWithMounts = "compression=zstd:chunked,cache-mounts=true"
	// idleSoon shortens the delay before idle work.
	idleSoon = "LAZYLAYER_TEST_DELAY=1s"
)

// project is a build with its own images, cache and cache mount. It writes every kind of state: lazy and streamed
// layers, a lazy cache mount, a step's result, a bulk copy and a context.
type project struct {
	name    string
	context string
}

// newProject pushes the project's images, and fills its cache.
func (l *lab) newProject(name string) (project, error) {
	p := project{name, filepath.Join(l.dir, name)}
	busybox, err := harness.BusyboxLayer()
	if err != nil {
		return p, err
	}
	for _, image := range []string{"-base", "-final"} {
		own := harness.Tar(harness.File("functions", 0o644, []byte(functions+"# "+name+image)))
		if err := l.registry.PushImage(name+image, ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, busybox, own); err != nil {
			return p, err
		}
	}
	if err := errors.Join(os.Mkdir(p.context, 0o755), os.WriteFile(p.context+"/file", []byte(name), 0o644)); err != nil {
		return p, err
	}
	_, err = l.buildOnHost(p.cachedSteps(l.registry.Address), harness.ExportFlags(p.cache(l.registry.Address), chunkedWithMounts)...)
	return p, err
}

func (p project) cache(registry string) string { return registry + "/" + p.name + "-cache" }

// run starts a step that has the cache mount at /c, and the context at /context.
func (p project) run() string {
	return fmt.Sprintf("RUN --mount=type=cache,id=%s,target=/c --mount=from=%[1]s,target=/context . /functions; ", p.name)
}

func (p project) cachedSteps(registry string) string {
	return fmt.Sprintf("FROM %s/%s-base AS cached\n", registry, p.name) +
		fmt.Sprintf("RUN --mount=type=cache,id=%s,target=/c . /functions; fill /stored; fill /c/stored\n", p.name)
}

// dockerfile adds steps that miss. /stamp differs whenever they run.
func (p project) dockerfile(registry string) string {
	return p.cachedSteps(registry) + "FROM cached AS step\n" +
		p.run() + `touch /c/stored/1?; [ -e /c/written ] || fill /c/written; fill /step; ` +
		`cat /proc/sys/kernel/random/uuid | tee /stamp | sed 's/^/stamp /'` +
		fmt.Sprintf("\nFROM %s/%s-final\nCOPY --from=cached /stored /copied\n", registry, p.name)
}

func (p project) flags(registry string) []string {
	return append(harness.ImportFlags(p.cache(registry)), "--local", p.name+"="+p.context, "--opt", "context:"+p.name+"=local:"+p.name)
}

// work builds the project in a machine.
func (p project) work(daemon *harness.Daemon, flags ...string) (harness.Build, error) {
	dockerfile := p.dockerfile(harness.GuestRegistry) + "COPY --from=step /stamp /\n"
	return daemon.Build(dockerfile, append(p.flags(harness.GuestRegistry), flags...)...)
}

// check builds the project again, and verifies every file. It fails if anything is torn, but not if it is missing.
// If the stamp is the one that work printed, hasWritten tells whether the cache mount kept that build's writes.
func (p project) check(daemon *harness.Daemon, unique string) (stamp string, hasWritten bool, _ error) {
	build, err := daemon.Build(p.checkingDockerfile(harness.GuestRegistry, unique), p.flags(harness.GuestRegistry)...)
	if err == nil && !build.Printed("all is whole") {
		err = fmt.Errorf("the check did not run:\n%s", build.Progress)
	}
	return stampOf(build), build.Printed("the mount has its writes"), err
}

func (p project) checkingDockerfile(registry, unique string) string {
	return p.dockerfile(registry) + strings.Replace(p.run(), "RUN", "RUN --mount=from=step,target=/s", 1) +
		fmt.Sprintf(": %s; [ $(cat /context/file) = %s ]; grep -q %[2]s-base /s/functions; ", unique, p.name) +
		"cmp /bin/busybox /s/bin/busybox; " +
		"for dir in /copied /s/stored /s/step /c/stored; do whole $dir; done; echo stamp $(cat /s/stamp); " +
		"if [ -e /c/written ]; then whole /c/written; echo the mount has its writes; fi; echo all is whole\n"
}

var stampLine = regexp.MustCompile(`stamp [0-9a-f-]{36}`)

func stampOf(build harness.Build) string { return stampLine.FindString(build.Progress) }

// isIdleWorkOver reports whether a daemon's log shows that the project's layers and its cache mount are directories.
func (p project) isIdleWorkOver(log string) bool {
	return strings.Contains(log, fmt.Sprintf(`cache mount \"%s\" is a native directory`, p.name))
}
