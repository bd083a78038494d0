// Package toplayer shows a step other modification times than its layers have, without changing those layers.
//
// The times are set through a temporary overlay, so the kernel copies each file with its owner, mode and attributes.
// That overlay's upper directory then lies on top of the step's layers for as long as the step runs.
package toplayer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/userns"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/inputs"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

const (
	// maxLayers keeps a mount's options within a page. containerd shortens them by the layers' common directory, which
	// the top layer is not in.
	maxLayers = 64
	// copiers is more than the cores, because a copy from a lazy layer waits for the network.
	copiers = 16
)

// Layer holds the copies for one of a step's mounts.
type Layer struct {
	// Files and Size count the regular files.
	Files int
	Size  int64

	dir string
	// upper is where the step's own files go. It is empty for a read-only mount.
	upper  string
	copies map[string]copied // by absolute path
}

type copied struct {
	real, shown unix.Timespec
	size        int64
	isDir       bool
}

// New makes a layer in parent that gives files of base the given times. It copies at most room bytes, smallest files
// first, and no file with hard links.
func New(ctx context.Context, parent string, base mount.Mount, times inputs.Times, room int64) (_ *Layer, err error) {
	lowers := lowersOf(base)
	if len(lowers) > maxLayers {
		return nil, fmt.Errorf("a mount has more than %d layers", maxLayers)
	}
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	l := &Layer{copies: map[string]copied{}}
	if base.Type == "overlay" {
		l.upper = snapshot.UpperDir(base)
	}
	if l.dir, err = os.MkdirTemp(parent, ""); err != nil {
		return nil, err
	}
	if err := l.fill(ctx, lowers, times, room); err != nil {
		return nil, errors.Join(err, l.Remove())
	}
	return l, nil
}

func lowersOf(base mount.Mount) []string {
	if base.Type == "overlay" {
		return snapshot.LowerDirs(base)
	}
	return []string{base.Source}
}

func overlayOf(options ...string) mount.Mount {
	options = append(options, "index=off")
	if userns.RunningInUserNS() {
		options = append(options, "userxattr")
	}
	return mount.Mount{Type: "overlay", Source: "overlay", Options: options}
}

func (l *Layer) files() string  { return l.dir + "/fs" }
func (l *Layer) merged() string { return l.dir + "/merged" }

func (l *Layer) fill(ctx context.Context, lowers []string, times inputs.Times, room int64) (err error) {
	work := l.dir + "/work"
	if err := errors.Join(makeRootLike(lowers[0], l.files()), os.Mkdir(work, 0o700), os.Mkdir(l.merged(), 0o700)); err != nil {
		return err
	}
	// Without volatile, the kernel would sync each copy.
	overlay := overlayOf("lowerdir="+strings.Join(lowers, ":"), "upperdir="+l.files(), "workdir="+work, "metacopy=off", "volatile")
	if err := overlay.Mount(l.merged()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unix.Unmount(l.merged(), unix.MNT_DETACH)) }()
	for name := range times {
		if err := l.choose(name, times); err != nil {
			return err
		}
	}
	var dirs, files []string
	bySize := func(a, b string) int { return cmp.Compare(l.copies[a].size, l.copies[b].size) }
	for _, name := range slices.SortedFunc(maps.Keys(l.copies), bySize) {
		switch c := l.copies[name]; {
		case c.isDir:
			dirs = append(dirs, name)
		case l.Size+c.size > room:
			delete(l.copies, name)
		default:
			files, l.Size = append(files, name), l.Size+c.size
			if times[name].IsRegular {
				l.Files++
			}
		}
	}
	if err := l.setTimes(ctx, files); err != nil {
		return err
	}
	return l.setTimes(ctx, dirs) // last, because parallel copies can change the time of their directory
}

// makeRootLike is needed because a read-only overlay takes its root from the top layer.
func makeRootLike(model, dir string) error {
	var stat unix.Stat_t
	if err := unix.Stat(model, &stat); err != nil {
		return &os.PathError{Op: "stat", Path: model, Err: err}
	}
	return errors.Join(os.Mkdir(dir, 0o700), os.Chown(dir, int(stat.Uid), int(stat.Gid)), unix.Chmod(dir, stat.Mode&0o7777),
		setTime(dir, stat.Mtim))
}

// choose adds a file and its parents to the copies. It follows no symlink.
func (l *Layer) choose(name string, times inputs.Times) error {
	if _, isChosen := l.copies[name]; isChosen {
		return nil
	}
	if name != "/" {
		if err := l.choose(path.Dir(name), times); err != nil {
			return err
		} else if !l.copies[path.Dir(name)].isDir {
			return &os.PathError{Op: "lstat", Path: name, Err: unix.ENOTDIR}
		}
	}
	var stat unix.Stat_t
	if err := unix.Lstat(l.merged()+name, &stat); err != nil {
		return &os.PathError{Op: "lstat", Path: name, Err: err}
	}
	c := copied{real: stat.Mtim, shown: stat.Mtim, size: stat.Size, isDir: stat.Mode&unix.S_IFMT == unix.S_IFDIR}
	earlier, hasEarlier := times[name]
	if hasEarlier {
		c.shown = unix.NsecToTimespec(earlier.Time * int64(time.Second))
	}
	if c.isDir || stat.Nlink == 1 || earlier.IsOnlyName { // a copy would break a link
		l.copies[name] = c
	}
	return nil
}

func (l *Layer) setTimes(ctx context.Context, names []string) error {
	slices.Sort(names) // the order of a layer's blob
	group, ctx := errgroup.WithContext(ctx)
	for part := range slices.Chunk(names, len(names)/copiers+1) {
		group.Go(func() (err error) {
			for i := 0; i < len(part) && err == nil; i++ {
				err = errors.Join(context.Cause(ctx), setTime(l.merged()+part[i], l.copies[part[i]].shown))
			}
			return err
		})
	}
	return group.Wait()
}

func setTime(name string, modified unix.Timespec) error {
	times := []unix.Timespec{{Nsec: unix.UTIME_OMIT}, modified}
	if err := unix.UtimesNanoAt(unix.AT_FDCWD, name, times, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return &os.PathError{Op: "setting the time of", Path: name, Err: err}
	}
	return nil
}

// RestoreTimes gives their real times to the files that the step has copied into its own layer without writing to them,
// as chmod does. The step's mounts must be gone.
func (l *Layer) RestoreTimes() error {
	if l.upper == "" {
		return nil
	}
	return filepath.WalkDir(l.upper, func(name string, found fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		c, isCopied := l.copies[path.Join("/", name[len(l.upper):])]
		if !isCopied && found.IsDir() {
			return fs.SkipDir
		} else if !isCopied {
			return nil
		}
		info, err := found.Info()
		if err != nil || info.ModTime().UnixNano() != c.shown.Nano() {
			return err
		}
		return setTime(name, c.real)
	})
}

// Remove deletes the layer.
func (l *Layer) Remove() error { return os.RemoveAll(l.dir) }

// RemoveAll deletes the layers that a killed daemon has left in parent.
func RemoveAll(parent string) error {
	entries, _ := os.ReadDir(parent) // RemoveAll reports any error
	for _, entry := range entries {
		left := Layer{dir: filepath.Join(parent, entry.Name())}
		_ = unix.Unmount(left.merged(), unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // it is seldom mounted
	}
	return os.RemoveAll(parent)
}
