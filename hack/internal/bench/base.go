package main

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// packageLayers lists the Debian packages in each layer of the stand-in base images, which imitate golang:1.25 and
// node. The two images share every layer but the last.
var packageLayers = [][]string{
	{"?essential", "apt"},
	{"ca-certificates", "curl", "gnupg", "netbase", "wget"},
	{"git", "mercurial", "openssh-client", "procps", "subversion"},
	{"g++", "gcc", "libc6-dev", "make", "pkg-config"},
	{"nodejs", "npm"},
}

// noPackagesInstalled makes apt resolve dependencies as if no package were installed.
var noPackagesInstalled = []string{"-o", "Dir::State::status=/dev/null", "-o", "Dir::Cache::pkgcache="}

func goLayers(dir string) ([][]byte, error) {
	layers, packagesErr := debianLayers(len(packageLayers)-1, dir)
	toolchain, toolchainErr := measure.ToolchainLayer()
	gopath := harness.Tar(harness.Dir("go", 0o1777), harness.Dir("go/bin", 0o1777), harness.Dir("go/src", 0o1777))
	return append(layers, toolchain, gopath, harness.Tar()), errors.Join(packagesErr, toolchainErr)
}

// rustLayers imitates the rust image, with Debian's compiler.
func rustLayers(dir string) ([][]byte, error) {
	shared := len(packageLayers) - 1
	layers, packagesErr := debianLayers(shared, dir)
	toolchain, toolchainErr := cachedLayer(filepath.Join(dir, "rust.tar"), shared, []string{"cargo"})
	linker := harness.Tar(harness.Symlink("usr/bin/cc", "gcc")) // what gcc's install script would do
	return append(layers, toolchain, linker), errors.Join(packagesErr, toolchainErr)
}

// debianLayers returns the first count layers of packageLayers. Their tars are cached in dir.
func debianLayers(count int, dir string) (layers [][]byte, err error) {
	for i := range count {
		layer, err := cachedLayer(filepath.Join(dir, strconv.Itoa(i)+".tar"), i, packageLayers[i])
		if err != nil {
			return nil, err
		}
		layers = append(layers, layer)
	}
	return layers, nil
}

// cachedLayer returns the packageLayer that is kept at path, and makes it if there is none.
func cachedLayer(path string, i int, packages []string) ([]byte, error) {
	layer, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		log.Printf("base image: unpacking %s", strings.Join(packages, " "))
		if layer, err = packageLayer(i, packages, filepath.Dir(path)); err == nil {
			err = errors.Join(os.WriteFile(path+".new", layer, 0o644), os.Rename(path+".new", path))
		}
	}
	return layer, err
}

// packageLayer unpacks what the packages add to the first i of packageLayers.
func packageLayer(i int, packages []string, dir string) ([]byte, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	scratch, err := os.MkdirTemp(dir, "unpack")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	below, belowErr := withDependencies(slices.Concat(packageLayers[:i]...))
	all, allErr := withDependencies(append(slices.Concat(packageLayers[:i]...), packages...))
	if err := errors.Join(belowErr, allErr); err != nil {
		return nil, err
	}
	added := slices.DeleteFunc(all, func(name string) bool { return slices.Contains(below, name) })
	script := `apt-get download -qq "$@" && for deb in *.deb; do dpkg-deb -x "$deb" root; done`
	if i == 0 { // what base-passwd's install script would do
		script += " && cp root/usr/share/base-passwd/passwd.master root/etc/passwd && cp root/usr/share/base-passwd/group.master root/etc/group"
	}
	unpack := exec.Command("sh", slices.Concat([]string{"-ec", script, "sh"}, noPackagesInstalled, added)...)
	unpack.Dir = scratch
	if _, err := harness.Output(unpack); err != nil {
		return nil, err
	}
	return measure.TarDirectory(filepath.Join(scratch, "root"))
}

// withDependencies asks apt what it would install on an empty system.
func withDependencies(packages []string) (names []string, err error) {
	flags := append([]string{"install", "--simulate", "--no-install-recommends"}, noPackagesInstalled...)
	plan, err := harness.Output(exec.Command("apt-get", append(flags, packages...)...))
	for line := range strings.Lines(plan) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[0] == "Inst" {
			names = append(names, fields[1])
		}
	}
	return names, err
}
