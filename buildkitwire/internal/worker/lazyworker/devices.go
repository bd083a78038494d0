package lazyworker

import (
	"debug/elf"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/executor"

	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// oneDeviceOption gives all files the overlay's st_dev. Without it, the files of each FUSE mount have their own st_dev,
// and tools that stay on one filesystem silently skip them. The drawback is that inode numbers need 64 bits. Only a
// step's own mounts get the option, because BuildKit's differ is slow on mounts with an option that it does not know.
const oneDeviceOption = "xino=on"

// loaders32 are the dynamic loaders of 32-bit programs on x86 and ARM.
var loaders32 = []string{"ld-linux.so.2", "ld-linux.so.3", "ld-linux-armhf.so.3"}

// withOneDevice adds oneDeviceOption to an overlay on FUSE layers, unless the step may run a 32-bit program.
func (s *step) withOneDevice(mounts []mount.Mount) []mount.Mount {
	lowers, release := s.worker.snapshotter.Use(mounts)
	defer release()
	if len(lowers.Chain) == 0 || mounts[0].Type != "overlay" {
		return mounts
	}
	if s.mayRun32Bit(snapshot.LowerDirs(mounts[0])) {
		return mounts
	}
	mounts = slices.Clone(mounts)
	mounts[0].Options = append(slices.Clone(mounts[0].Options), oneDeviceOption)
	return mounts
}

// programsNamedBy returns the paths in a command line, which may be a script for a shell.
func programsNamedBy(meta executor.Meta) (paths []string) {
	const maxPaths = 32
	endsWord := func(r rune) bool { return strings.ContainsRune(" \t\n;&|()<>`'\"", r) }
	for _, argument := range meta.Args {
		for word := range strings.FieldsFuncSeq(argument, endsWord) {
			// Skip /bin/sh: it always has its image's platform, and reading it here would delay every step.
			if !strings.Contains(word, "/") || word == "/bin/sh" || len(paths) == maxPaths {
				continue
			}
			if !path.IsAbs(word) {
				word = path.Join(meta.Cwd, word)
			}
			paths = append(paths, word)
		}
	}
	return paths
}

// mayRun32Bit reports whether this or an earlier mount of the step has a 32-bit program. Without large file support,
// such a program cannot stat files with 64-bit inode numbers. The root is mounted first, so its programs count for the
// step's other mounts too.
func (s *step) mayRun32Bit(layerDirs []string) bool {
	if !s.is32Bit.Load() && slices.ContainsFunc(layerDirs, func(dir string) bool { return has32BitProgram(dir, s.programs) }) {
		s.is32Bit.Store(true)
	}
	return s.is32Bit.Load()
}

func has32BitProgram(layerDir string, programs []string) bool {
	root, err := os.OpenRoot(layerDir)
	if err != nil {
		return false
	}
	defer root.Close()
	for _, loader := range loaders32 {
		for _, dir := range []string{"lib/", "usr/lib/"} {
			if _, err := root.Lstat(dir + loader); err == nil {
				return true
			}
		}
	}
	return slices.ContainsFunc(programs, func(name string) bool { return is32BitProgram(root, path.Clean("./"+name)) })
}

func is32BitProgram(root *os.Root, name string) bool {
	if info, err := root.Stat(name); err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return false
	}
	file, err := root.Open(name)
	if err != nil {
		return false
	}
	defer file.Close()
	start := make([]byte, elf.EI_CLASS+1)
	_, err = io.ReadFull(file, start)
	return err == nil && string(start[:elf.EI_CLASS]) == elf.ELFMAG && elf.Class(start[elf.EI_CLASS]) == elf.ELFCLASS32
}
