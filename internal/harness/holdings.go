package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Holdings is the resources that a daemon and its FUSE server hold at one moment.
type Holdings struct {
	// Mounts counts the layers that are mounted with FUSE.
	Mounts, Threads, Descriptors int
	// AnonymousKiB is resident memory that no file backs.
	AnonymousKiB int
}

// ownProcesses returns the /proc directories of the daemon and its FUSE server.
// It leaves out rootlesskit and build steps.
func (d *Daemon) ownProcesses() (dirs []string) {
	for pid, line := range d.Family() {
		if name := filepath.Base(line[0]); name == Lazylayerd.name || name == Buildkitd.name || len(line) > 1 && line[1] == "serve-mounts" {
			dirs = append(dirs, fmt.Sprint("/proc/", pid))
		}
	}
	return dirs
}

// Holdings measures the daemon's resources. All values are zero once the daemon has exited.
func (d *Daemon) Holdings() (h Holdings) {
	for _, dir := range d.ownProcesses() {
		status, _ := os.ReadFile(dir + "/status")
		field := func(name string) (value int) {
			_, rest, _ := strings.Cut(string(status), name+":")
			_, _ = fmt.Sscan(rest, &value)
			return value
		}
		descriptors, _ := os.ReadDir(dir + "/fd")
		mounts, _ := os.ReadFile(dir + "/mountinfo")
		h.Mounts = max(h.Mounts, strings.Count(string(mounts), " - fuse.lazylayer "))
		h.Threads += field("Threads")
		h.Descriptors += len(descriptors)
		h.AnonymousKiB += field("RssAnon")
	}
	return h
}

// DiskUsed returns the disk space that a rootless daemon's state uses, in bytes.
// It includes deleted files that the daemon still has open.
func (h *Host) DiskUsed(d *Daemon) (bytes int64, err error) {
	// du fails if a file is deleted while it runs, but still prints the total.
	text, err := Output(h.Command("rootlesskit", "du", "--summarize", "--block-size=1", d.StateDir))
	if _, scanErr := fmt.Sscan(text, &bytes); scanErr != nil {
		return 0, fmt.Errorf("du printed %q: %w", text, errors.Join(err, scanErr))
	}
	type fileID struct{ device, inode uint64 }
	seen := map[fileID]bool{}
	for _, dir := range d.ownProcesses() {
		links, _ := filepath.Glob(dir + "/fd/*")
		for _, link := range links {
			var file syscall.Stat_t
			target, _ := os.Readlink(link)
			if strings.HasSuffix(target, " (deleted)") && syscall.Stat(link, &file) == nil && file.Nlink == 0 && !seen[fileID{file.Dev, file.Ino}] {
				seen[fileID{file.Dev, file.Ino}] = true
				bytes += file.Blocks * 512
			}
		}
	}
	return bytes, nil
}
