package main

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	// leftOut matches the files that nobody reads in a container, and var/run, which is replaced by a symlink.
	leftOut = regexp.MustCompile(`^(usr/share/(info|locale|man|doc/.*\.gz$)|var/run$)`)
	// fromUtilLinux matches unshare, the only program needed from util-linux. busybox's unshare does not support
	// cgroup namespaces.
	fromUtilLinux = regexp.MustCompile(`^usr/(bin/unshare|share/doc/util-linux(/copyright)?)$`)
	certificate   = regexp.MustCompile(`^usr/share/ca-certificates/mozilla/.*\.crt$`)
)

// idMappers get one file capability each instead of set-user-ID. Running as root, they would also need CAP_SYS_ADMIN,
// which an unprivileged container lacks.
var idMappers = map[string]int{"usr/bin/newuidmap": unix.CAP_SETUID, "usr/bin/newgidmap": unix.CAP_SETGID}

// tree holds a layer's entries. If two entries have the same name, the first is kept.
type tree struct {
	entries []harness.TarEntry
	byName  map[string]harness.TarEntry
}

func (t *tree) add(entry harness.TarEntry) {
	if _, exists := t.byName[path.Clean(entry.Name)]; !exists {
		t.entries, t.byName[path.Clean(entry.Name)] = append(t.entries, entry), entry
	}
}

// debianLayer returns a layer with everything that an image needs other than our programs, and with no set-ID files.
// It also does the work of the packages' install scripts.
func debianLayer(all []unpacked, without []string) ([]byte, error) {
	root := tree{byName: map[string]harness.TarEntry{}}
	var status, certificates []byte
	for _, p := range all {
		if slices.Contains(without, p.name) || strings.Contains(p.name, "-dev") { // those only serve to compile runc
			continue
		}
		status = append(status, p.control+"Status: install ok installed\n\n"...) // for image scanners
		for _, entry := range p.entries {
			name := path.Clean(entry.Name)
			if leftOut.MatchString(name) || p.name == "util-linux" && !fromUtilLinux.MatchString(name) {
				continue
			}
			if certificate.MatchString(name) {
				certificates = append(append(certificates, bytes.TrimSpace(entry.Content)...), '\n')
			}
			entry.Mode &^= unix.S_ISUID | unix.S_ISGID
			if capability, ok := idMappers[name]; ok {
				entry.Format, entry.PAXRecords = tar.FormatPAX, map[string]string{"SCHILY.xattr.security.capability": fileCapability(capability)}
			}
			root.add(entry)
		}
	}
	root.add(harness.File("var/lib/dpkg/status", 0o644, status))
	root.add(harness.File("etc/ssl/certs/ca-certificates.crt", 0o644, certificates))
	root.add(harness.Symlink("var/run", "/run"))
	applets, err := appletsOf(root.byName["usr/bin/busybox"].Content)
	for _, applet := range applets {
		root.add(harness.Symlink("usr/bin/"+applet, "busybox"))
	}
	return harness.Tar(root.entries...), err
}

// appletsOf returns the list that `busybox --list` would print. It reads the list from the binary, because a busybox
// for another architecture cannot be run.
func appletsOf(busybox []byte) ([]string, error) {
	table := regexp.MustCompile(`\[\x00\[\[\x00([\w.-]+\x00)+?zcat\x00`).Find(busybox)
	applets := strings.FieldsFunc(string(table), func(r rune) bool { return r == 0 })
	if !slices.Contains(applets, "sh") {
		return nil, errors.New("busybox's table of commands was not found")
	}
	return applets, nil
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
