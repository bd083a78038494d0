package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

// ErrOutOfPatience means that a build was stopped after Daemon.Patience.
var ErrOutOfPatience = errors.New("the build took too long")

// Build is the outcome of one buildctl build.
type Build struct {
	Dockerfile string
	// Progress is buildctl's plain output.
	Progress string
	Wall     time.Duration
	CPU      time.Duration // of the client
}

// BuildArguments writes a Dockerfile to dir and returns buildctl's arguments for it.
func BuildArguments(dir, dockerfile string) ([]string, error) {
	context, err := os.MkdirTemp(dir, "context")
	if err == nil {
		err = os.Chmod(context, 0o755)
	}
	if err != nil {
		return nil, err
	}
	arguments := []string{"build", "--progress=plain", "--frontend=dockerfile.v0", "--local", "context=" + context, "--local", "dockerfile=" + context}
	return arguments, os.WriteFile(filepath.Join(context, "Dockerfile"), []byte(dockerfile), 0o644)
}

// Build runs buildctl build. Progress is set even if the build fails.
func (d *Daemon) Build(dockerfile string, flags ...string) (Build, error) {
	arguments, err := BuildArguments(filepath.Dir(d.StateDir), dockerfile)
	if err != nil {
		return Build{}, err
	}
	command := d.Buildctl(append(arguments, flags...)...)
	var output strings.Builder
	command.Stdout, command.Stderr = &output, &output
	start := time.Now()
	if err = command.Start(); err == nil {
		if d.Patience > 0 {
			defer time.AfterFunc(d.Patience, func() { _ = command.Process.Signal(os.Interrupt) }).Stop()
		}
		err = command.Wait()
	}
	build := Build{Dockerfile: dockerfile, Progress: output.String(), Wall: time.Since(start)}
	if d.Patience > 0 && build.Wall >= d.Patience {
		return build, ErrOutOfPatience
	}
	if err != nil {
		return build, fmt.Errorf("buildctl: %w\n%s", err, build.Progress)
	}
	build.CPU = CPUTime(command.ProcessState)
	return build, nil
}

// CPUTime covers a process and the children that it waited for.
func CPUTime(state *os.ProcessState) time.Duration { return state.UserTime() + state.SystemTime() }

// ImportFlags imports one registry cache.
func ImportFlags(ref string) []string { return []string{"--import-cache", "type=registry,ref=" + ref} }

// ExportFlags exports one registry cache, with mode=max and the given attributes.
func ExportFlags(ref, attributes string) []string {
	return []string{"--export-cache", "type=registry,ref=" + ref + ",mode=max," + attributes}
}

// CacheFlags imports and exports one registry cache.
func CacheFlags(ref, attributes string) []string {
	return append(ImportFlags(ref), ExportFlags(ref, attributes)...)
}

var runStep = regexp.MustCompile(`(?m)^(#\d+) \[[^\]]*\d+/\d+\] RUN `)

// Runs counts the RUN steps that were taken from a cache, and those that were not.
func (b Build) Runs() (cached, executed int) {
	seen := map[string]bool{}
	for _, match := range runStep.FindAllStringSubmatch(b.Progress, -1) {
		vertex := match[1]
		switch {
		case seen[vertex]:
		// A hit whose layers are then extracted ends with DONE, and may never say CACHED.
		case strings.Contains(b.Progress, "\n"+vertex+" CACHED\n") || strings.Contains(b.Progress, "\n"+vertex+" extracting "):
			cached++
		default:
			executed++
		}
		seen[vertex] = true
	}
	return cached, executed
}

// Extracted reports whether BuildKit unpacked any layer.
func (b Build) Extracted() bool { return strings.Contains(b.Progress, " extracting sha256:") }

// Printed reports whether a step wrote exactly this line.
func (b Build) Printed(line string) bool {
	return regexp.MustCompile(`(?m)^#\d+ \d+\.\d+ ` + regexp.QuoteMeta(line) + `$`).MatchString(b.Progress)
}

// BuildKit adds the time to a status line only if it took more than 10 ms.
var finishedStatus = regexp.MustCompile(`(?m)^#\d+ (.*?)(?: \d+\.\ds)? done$`)

// TimesDone counts the status lines that ended with exactly this text, however long they took.
func (b Build) TimesDone(status string) (count int) {
	for _, match := range finishedStatus.FindAllStringSubmatch(b.Progress, -1) {
		if match[1] == status {
			count++
		}
	}
	return count
}
