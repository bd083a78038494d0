package main

import (
	"archive/tar"
	"encoding/binary"
	"errors"
	"io"
	"os/exec"
	"path"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	debianRelease = "trixie"
	packages      = "base-files,busybox-static,ca-certificates,fuse-overlayfs,git,openssh-client,pigz,rootlesskit,runc,uidmap,xz-utils"
)

// No package's own script runs, so that any architecture can be unpacked. These hooks get the root as $1.
const (
	// skipNeedless calls installed what only those scripts, and git's rarer commands, depend on.
	skipNeedless = `printf 'Package: %s\nStatus: install ok installed\nVersion: 99:0\nArchitecture: all\n\n' \
		adduser debconf init-system-helpers liberror-perl passwd perl > "$1/var/lib/dpkg/status"`
	// configure also lists the packages where scanners look for them.
	configure = `set -e; cd "$1"
		for deb in var/cache/apt/archives/*.deb; do
			dpkg-deb --field "$deb"; printf 'Status: install ok installed\n\n'
		done > var/lib/dpkg/status
		awk 1 usr/share/ca-certificates/mozilla/*.crt > etc/ssl/certs/ca-certificates.crt
		for applet in $(busybox --list) install; do [ -e "usr/bin/$applet" ] || ln -s busybox "usr/bin/$applet"; done
		ln -sfn /run var/run`
)

// leftOut matches what came from this machine, and what nobody reads in a container.
var leftOut = regexp.MustCompile(`^(dev/.|etc/(apt|fstab|hostname|resolv\.conf)|usr/share/(info|locale|man|doc/.*\.gz$)|var/(cache|lib)/apt)`)

// idMappers get one capability each in place of set-user-ID. As root, they would
// also need CAP_SYS_ADMIN, which a container without privilege lacks.
var idMappers = map[string]int{"usr/bin/newuidmap": unix.CAP_SETUID, "usr/bin/newgidmap": unix.CAP_SETGID}

// debianLayer has all that the image needs beside our programs, and no set-ID file.
func debianLayer(architecture string) ([]byte, error) {
	unpacked, err := harness.Output(exec.Command("mmdebstrap", "--quiet", "--variant=extract", "--architectures="+architecture,
		"--include="+packages, "--setup-hook="+skipNeedless, "--extract-hook="+configure, debianRelease, "-"))
	if err != nil {
		return nil, err
	}
	var entries []harness.TarEntry
	for archive := tar.NewReader(strings.NewReader(unpacked)); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return harness.Tar(entries...), nil
		} else if err != nil {
			return nil, err
		}
		name := path.Clean(header.Name)
		if leftOut.MatchString(name) {
			continue
		}
		header.Mode &^= unix.S_ISUID | unix.S_ISGID
		if capability, ok := idMappers[name]; ok {
			header.Format, header.PAXRecords = tar.FormatPAX, map[string]string{"SCHILY.xattr.security.capability": fileCapability(capability)}
		}
		content, err := io.ReadAll(archive)
		if err != nil {
			return nil, err
		}
		entries = append(entries, harness.TarEntry{Header: *header, Content: content})
	}
}

// fileCapability is what `setcap NAME=ep` would store.
func fileCapability(capability int) string {
	const revision2, effective = 0x02000000, 1
	var value []byte
	for _, word := range []uint32{revision2 | effective, 1 << capability, 0, 0, 0} {
		value = binary.LittleEndian.AppendUint32(value, word)
	}
	return string(value)
}
