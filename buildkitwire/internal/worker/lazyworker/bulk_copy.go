package lazyworker

// BuildKit copies on one core, and through FUSE with three round trips per file. So it is shown each large directory as
// a directory that holds only a marker file. BuildKit copies everything else as usual, and the FUSE server then writes
// the directory's files to where the marker was copied. This is correct only if the destination holds nothing else, so
// that no merge rules apply. Otherwise BuildKit does the whole copy.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	rootedpaths "github.com/containerd/continuity/fs"
	"github.com/containerd/continuity/sysx"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/snapshot"
	"github.com/lazylayer/lazylayer/internal/util/disk"
)

const (
	// minBulkFiles is how many files make a directory worth an extra mount. maxBulkDirs limits those mounts.
	minBulkFiles = 32
	maxBulkDirs  = 512
)

// bulkCopy is one COPY of a directory's contents from a stage.
type bulkCopy struct {
	compat.DirectoryCopy
	worker *Worker
	group  session.Group
	files  protocol.FilesRequest
	marker string
	// top is the source's path with symlinks resolved. dirs are the directories whose files are written in bulk.
	top  string
	dirs []string
}

// destOf returns where one of the source's directories is copied to, below root.
func (c *bulkCopy) destOf(root, dir string) (string, error) {
	return rootedpaths.RootPath(root, path.Join("/", c.Dest, strings.TrimPrefix(dir, c.top)))
}

// chooseDirs selects the topmost directories that hold only copyable files, and whose destinations in base are missing
// or empty. base may be nil.
func (c *bulkCopy) chooseDirs(ctx context.Context, base cache.ImmutableRef) error {
	type tally struct {
		files   int
		isMixed bool
	}
	var all []string
	below := map[string]*tally{}
	err := c.worker.server.ListFiles(ctx, c.files, func(file protocol.ListedFile) {
		for dir := file.Path; dir != "/" && below[path.Dir(dir)] != nil; {
			dir = path.Dir(dir)
			below[dir].files++
			below[dir].isMixed = below[dir].isMixed || !file.IsCopyable
		}
		if file.Mode&unix.S_IFMT == unix.S_IFDIR {
			// Exclude the root, which cannot be mounted over, and names that are not UTF-8, which JSON requests cannot
			// carry.
			all, below[file.Path] = append(all, file.Path), &tally{isMixed: file.Path == "/" || !utf8.ValidString(file.Path)}
		}
	})
	if err != nil || len(all) == 0 {
		return err
	}
	c.top = all[0]
	all = slices.DeleteFunc(all, func(dir string) bool { return below[dir].isMixed || below[dir].files < minBulkFiles })
	choose := func(isFree func(dir string) bool) {
		for _, dir := range all { // each directory is listed right before its subdirectories
			if last := len(c.dirs) - 1; (last < 0 || !strings.HasPrefix(dir, c.dirs[last]+"/")) && isFree(dir) {
				c.dirs = append(c.dirs, dir)
			}
		}
		slices.SortStableFunc(c.dirs, func(a, b string) int { return cmp.Compare(below[b].files, below[a].files) })
		c.dirs = c.dirs[:min(len(c.dirs), maxBulkDirs)]
	}
	if base == nil || len(all) == 0 {
		choose(func(string) bool { return true })
		return nil
	}
	return compat.WithMount(ctx, base, c.group, func(root string) error {
		choose(func(dir string) bool {
			dest, err := c.destOf(root, dir)
			names, listErr := disk.FirstNames(dest)
			return err == nil && len(names) == 0 && (listErr == nil || errors.Is(listErr, os.ErrNotExist))
		})
		return nil
	})
}

// coverWithMarkers makes each chosen directory below root hold only a marker.
func (c *bulkCopy) coverWithMarkers(root, stubs string) error {
	c.marker = filepath.Base(stubs)
	for i, dir := range c.dirs {
		if err := c.cover(root+dir, filepath.Join(stubs, strconv.Itoa(i))); err != nil {
			return err
		}
	}
	return nil
}

// cover hides dir by mounting stub over it. stub gets dir's attributes, and holds only the marker.
func (c *bulkCopy) cover(dir, stub string) error {
	var stat unix.Stat_t
	if err := errors.Join(unix.Lstat(dir, &stat), requireNoXattrs(dir)); err != nil {
		return err
	}
	return errors.Join(
		os.Mkdir(stub, 0o700), os.WriteFile(filepath.Join(stub, c.marker), nil, 0o600), requireNoXattrs(stub),
		os.Chown(stub, int(stat.Uid), int(stat.Gid)), unix.Chmod(stub, stat.Mode&0o7777),
		unix.UtimesNano(stub, []unix.Timespec{stat.Atim, stat.Mtim}), unix.Mount(stub, dir, "", unix.MS_BIND, ""))
}

// requireNoXattrs rules out a default ACL, which would affect the files created in dir.
func requireNoXattrs(dir string) error {
	names, err := sysx.LListxattr(dir)
	if slices.ContainsFunc(names, func(name string) bool { return name != "security.selinux" }) {
		return errors.New("a directory has extended attributes")
	}
	return err
}

// fill replaces each marker with the files of its directory. This is safe because nothing else has seen the result yet.
func (c *bulkCopy) fill(ctx context.Context, result cache.ImmutableRef) error {
	var places []string
	err := compat.WithMount(ctx, result, c.group, func(root string) error {
		for _, dir := range c.dirs {
			dest, err := c.destOf(root, dir)
			names, listErr := disk.FirstNames(dest)
			if err := errors.Join(err, listErr, requireNoXattrs(dest)); err != nil || !slices.Equal(names, []string{c.marker}) {
				return errors.Join(fmt.Errorf("%.200q has not landed in an empty directory", dir), err)
			}
			places = append(places, strings.TrimPrefix(dest, root))
		}
		return nil
	})
	if err != nil {
		return err
	}
	mounts, release, err := compat.MountsOf(ctx, result, c.group)
	if err != nil {
		return err
	}
	defer release()
	layers := snapshot.DirsOf(mounts[0])
	upper := layers[len(layers)-1]
	written, err := c.worker.journal.Begin(compat.SnapshotOf(result))
	if err != nil {
		return err
	}
	defer written()
	var writes errgroup.Group
	writes.SetLimit(runtime.GOMAXPROCS(0))
	for i, dir := range c.dirs {
		writes.Go(func() error { return c.fillDir(ctx, dir, upper+places[i]) })
	}
	return writes.Wait()
}

func (c *bulkCopy) fillDir(ctx context.Context, dir, dest string) error {
	var stat, marked unix.Stat_t
	marker := filepath.Join(dest, c.marker)
	if err := errors.Join(unix.Lstat(dest, &stat), unix.Lstat(marker, &marked), os.Remove(marker)); err != nil {
		return err
	}
	request := protocol.WriteRequest{Files: c.files, Dest: dest}
	request.Files.Selection = protocol.Selection{Path: dir}
	if c.SetsOwner {
		request.Owner = &protocol.Owner{UID: marked.Uid, GID: marked.Gid} // BuildKit resolved the names for the marker
	}
	if !utf8.ValidString(dest) {
		return errors.New("a directory's name is not UTF-8")
	} else if err := c.worker.server.WriteFiles(ctx, request); err != nil {
		return err
	}
	return unix.UtimesNano(dest, []unix.Timespec{stat.Atim, stat.Mtim})
}
