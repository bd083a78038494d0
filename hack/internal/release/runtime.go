package main

// Debian's runc and rootlesskit are older than those in BuildKit's own images, so they are compiled from their modules.

import (
	"archive/tar"
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var (
	triplets = map[string]string{"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}
	// sysrootPackages are the packages that runc is compiled against.
	sysrootPackages = []string{"base-files", "libc6", "libc6-dev", "libseccomp2", "libseccomp-dev", "linux-libc-dev"}
)

// runtimeFiles holds each program's binary and licence notices, named as under /usr.
type runtimeFiles map[harness.Program][]harness.TarEntry

func (f flavor) filesOf(all runtimeFiles) (files []harness.TarEntry) {
	for _, program := range f.runtime {
		files = append(files, all[program]...)
	}
	return files
}

func buildRuntime(architecture string, debian []unpacked) (runtimeFiles, error) {
	sysroot, err := writeSysroot(debian)
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(sysroot)
	withSeccomp := []string{
		"CGO_ENABLED=1", "CC=" + triplets[architecture] + "-gcc --sysroot=" + sysroot,
		"GOFLAGS=" + os.Getenv("GOFLAGS") + " -tags=seccomp,netgo,osusergo",
		"PKG_CONFIG_SYSROOT_DIR=" + sysroot, "PKG_CONFIG_LIBDIR=" + filepath.Join(sysroot, "usr/lib", triplets[architecture], "pkgconfig"),
	}
	files := runtimeFiles{}
	for program, env := range map[harness.Program][]string{harness.Runc: withSeccomp, harness.Rootlesskit: nil} {
		name := path.Base(program.ImportPath)
		binary, err := compile(program, architecture, env, "-buildid=") // the ID would depend on the sysroot's path
		notices, noticesErr := thirdPartyNotices(architecture, env, program)
		if err := errors.Join(err, noticesErr); err != nil {
			return nil, err
		}
		files[program] = []harness.TarEntry{harness.File("bin/"+name, 0o755, binary), harness.File(docDir+"/THIRD_PARTY."+name, 0o644, notices)}
	}
	return files, nil
}

// writeSysroot extracts the headers and libraries into a directory. Go's build cache ignores their contents but not
// their path, so the path is derived from the packages.
func writeSysroot(debian []unpacked) (string, error) {
	var controls string
	var entries []harness.TarEntry
	for _, p := range debian {
		if slices.Contains(sysrootPackages, p.name) {
			controls, entries = controls+p.control, append(entries, p.entries...)
		}
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "lazylayer-sysroot-"+digest.FromString(controls).Encoded())
	err = os.RemoveAll(dir)
	for i := 0; i < len(entries) && err == nil; i++ {
		switch entry, name := entries[i], filepath.Join(dir, entries[i].Name); entry.Typeflag {
		case tar.TypeDir:
			err = os.MkdirAll(name, 0o755)
		case tar.TypeReg:
			err = os.WriteFile(name, entry.Content, 0o644)
		case tar.TypeSymlink:
			err = os.Symlink(entry.Linkname, name)
		}
	}
	return dir, err
}
