package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	debianRelease  = "trixie"
	wantedPackages = "base-files,busybox-static,ca-certificates,fuse-overlayfs,git,openssh-client,pigz,uidmap,util-linux,xz-utils," +
		"libc6-dev,libseccomp-dev" // to compile runc against the image's own libraries
	// skipNeedless is a hook that marks some packages as installed, so that they are not downloaded. Only install
	// scripts and programs that we leave out depend on them. The hook gets the root directory as $1.
	skipNeedless = `printf 'Package: %s\nStatus: install ok installed\nVersion: 99:0\nArchitecture: all\n\n' \
		adduser debconf init-system-helpers liberror-perl libpam-modules libpam-runtime libsystemd0 passwd perl \
		libcrypt-dev rpcsvc-proto > "$1/var/lib/dpkg/status"`
)

// packages are Debian package files, each named ARCHITECTURE/FILE. Debian replaces packages over time, so a release
// includes the packages that it was made from. Apart from them, an image does not depend on the build machine or the
// date.
type packages []harness.TarEntry

// downloadPackages downloads Debian's current packages. It runs none of their scripts, so it needs no privileges and
// works for any architecture.
func downloadPackages(architecture string) (all packages, _ error) {
	dir, err := os.MkdirTemp("", "lazylayer-release-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	command := exec.Command("mmdebstrap", "--quiet", "--mode=chrootless", "--skip=check/chrootless", "--variant=extract", "--architectures="+architecture,
		"--include="+wantedPackages, "--setup-hook="+skipNeedless, `--extract-hook=cp "$1"/var/cache/apt/archives/*.deb "$PACKAGES"`, debianRelease, os.DevNull)
	command.Env = append(os.Environ(), "PACKAGES="+dir)
	if _, err := harness.Output(command); err != nil {
		return nil, err
	}
	files, err := os.ReadDir(dir)
	for _, file := range files {
		content, err := os.ReadFile(filepath.Join(dir, file.Name()))
		if err != nil {
			return nil, err
		}
		all = append(all, harness.File(architecture+"/"+file.Name(), 0o644, content))
	}
	return all, err
}

// readPackages reads the packages from the archive of an earlier release.
func readPackages(archive, architecture string) (packages, error) {
	content, err := os.ReadFile(archive)
	if err != nil {
		return nil, err
	}
	entries, err := harness.Untar(content)
	entries = slices.DeleteFunc(entries, func(entry harness.TarEntry) bool { return path.Dir(entry.Name) != architecture })
	if err != nil || len(entries) == 0 {
		return nil, errors.Join(fmt.Errorf("%s has no packages for %s", archive, architecture), err)
	}
	return entries, nil
}

// unpacked is the contents of one Debian package.
type unpacked struct {
	name, control string
	entries       []harness.TarEntry
}

func (all packages) unpack() (list []unpacked, _ error) {
	file, err := os.CreateTemp("", "lazylayer-release-")
	if err != nil {
		return nil, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	for _, deb := range all {
		if err := os.WriteFile(file.Name(), deb.Content, 0o600); err != nil {
			return nil, err
		}
		control, controlErr := harness.Output(exec.Command("dpkg-deb", "--field", file.Name()))
		files, filesErr := harness.Output(exec.Command("dpkg-deb", "--fsys-tarfile", file.Name()))
		entries, err := harness.Untar([]byte(files))
		if err := errors.Join(controlErr, filesErr, err); err != nil {
			return nil, fmt.Errorf("%s: %w", deb.Name, err)
		}
		name, _, _ := strings.Cut(path.Base(deb.Name), "_")
		list = append(list, unpacked{name, control, entries})
	}
	return list, nil
}
