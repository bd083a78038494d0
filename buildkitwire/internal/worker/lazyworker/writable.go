package lazyworker

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// writableOverlays tracks the lazy layers under each writable snapshot that is in use. BuildKit mounts those snapshots
// itself, in its pool, and shows the executor only a bind mount. The snapshot is therefore looked up in the kernel's
// mount table.
type writableOverlays struct {
	poolDir string

	mu   sync.Mutex
	uses map[string][]*use // by snapshot ID
}

// snapshotID finds the ID in "upperdir=…/ID/fs". The rest of the path is of no
// use: the kernel escapes some characters in it.
func snapshotID(options []string) string {
	for _, option := range options {
		if dir, ok := strings.CutPrefix(option, "upperdir="); ok {
			return filepath.Base(filepath.Dir(dir))
		}
	}
	return ""
}

func (w *writableOverlays) add(mounts []mount.Mount, u *use) (remove func()) {
	id := snapshotID(mounts[0].Options)
	if id == "" {
		return func() {}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.uses[id] = append(w.uses[id], u)
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.uses[id] = slices.DeleteFunc(w.uses[id], func(other *use) bool { return other == u }); len(w.uses[id]) == 0 {
			delete(w.uses, id)
		}
	}
}

// behind returns the lazy layers behind mounts, if mounts is a bind mount from the pool.
func (w *writableOverlays) behind(mounts []mount.Mount) ([]*use, error) {
	if !compat.IsPooled(mounts, w.poolDir) {
		return nil, nil
	}
	w.mu.Lock()
	anyLazy := len(w.uses) > 0
	w.mu.Unlock()
	if !anyLazy {
		return nil, nil
	}
	dir, err := filepath.EvalSymlinks(mounts[0].Source)
	if err != nil {
		return nil, err
	}
	found, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(dir))
	if err != nil {
		return nil, err
	}
	id := ""
	if len(found) == 1 {
		id = snapshotID(strings.Split(found[0].VFSOptions, ","))
	}
	if id == "" {
		return nil, fmt.Errorf("cannot tell which layers are mounted at %s", dir)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.uses[id]), nil
}
