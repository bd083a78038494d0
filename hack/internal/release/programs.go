package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const docDir = "share/doc/lazylayer"

// buildPrograms returns what is installed under a prefix such as /usr/local.
func buildPrograms(version, architecture string) ([]harness.TarEntry, error) {
	buildKit, err := harness.Output(harness.Buildctl.Go(".", "list", "-m", "-f", "{{.Version}}", "github.com/moby/buildkit"))
	if err != nil {
		return nil, err
	}
	daemon, err := compile(harness.Lazylayerd, architecture, nil, "-X main.release="+version)
	if err != nil {
		return nil, err
	}
	client, clientErr := compile(harness.Buildctl, architecture, nil, "-X github.com/moby/buildkit/version.Version="+strings.TrimSpace(buildKit))
	daemonless, daemonlessErr := harness.DaemonlessScript(".")
	license, licenseErr := os.ReadFile("LICENSE")
	notices, noticesErr := thirdPartyNotices(architecture, nil, harness.Lazylayerd, harness.Buildctl)
	return []harness.TarEntry{
		harness.File("bin/lazylayerd", 0o755, daemon), harness.Symlink("bin/buildkitd", "lazylayerd"),
		harness.File("bin/buildctl", 0o755, client), harness.File("bin/buildctl-daemonless.sh", 0o755, daemonless),
		harness.File(docDir+"/LICENSE", 0o644, license), harness.File(docDir+"/THIRD_PARTY", 0o644, notices),
	}, errors.Join(clientErr, daemonlessErr, licenseErr, noticesErr)
}

func goFor(architecture string, program harness.Program, arguments ...string) *exec.Cmd {
	command := program.Go(".", append(arguments, program.ImportPath)...)
	command.Env = append(command.Env, "GOOS=linux", "GOARCH="+architecture)
	return command
}

// compile builds a program, which is static unless env enables cgo. It embeds no version control information, because
// tags may differ between checkouts.
func compile(program harness.Program, architecture string, env []string, linkerFlags string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "lazylayer-release-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "program")
	command := goFor(architecture, program, "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w "+linkerFlags, "-o", path)
	command.Env = append(command.Env, env...)
	if _, err := harness.Output(command); err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}

var noticeName = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice)`)

// thirdPartyNotices collects the licence notices of Go and of every linked module, as those licences require.
func thirdPartyNotices(architecture string, env []string, programs ...harness.Program) ([]byte, error) {
	root, err := harness.Output(exec.Command("go", "env", "GOROOT"))
	if err != nil {
		return nil, err
	}
	modules := []string{"Go " + root}
	for _, program := range programs {
		const format = "{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}"
		command := goFor(architecture, program, "list", "-deps", "-f", format)
		command.Env = append(command.Env, env...)
		listed, err := harness.Output(command)
		if err != nil {
			return nil, err
		}
		modules = slices.AppendSeq(modules, strings.Lines(listed))
	}
	slices.Sort(modules)
	var notices bytes.Buffer
	for _, line := range slices.Compact(modules) {
		module, dir, _ := strings.Cut(strings.TrimSpace(line), " ")
		files, err := os.ReadDir(dir)
		if err != nil {
			return nil, err
		}
		for _, file := range files {
			if file.Type().IsRegular() && noticeName.MatchString(file.Name()) && filepath.Ext(file.Name()) != ".go" {
				text, err := os.ReadFile(filepath.Join(dir, file.Name()))
				if err != nil {
					return nil, err
				}
				fmt.Fprintf(&notices, "==> %s: %s\n\n%s\n", module, file.Name(), text)
			}
		}
	}
	return notices.Bytes(), nil
}
