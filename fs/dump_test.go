package fs_test

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var started = time.Now().Add(-time.Minute)

func moment(at unix.Timespec) string {
	if at.Sec > started.Unix() {
		return "now"
	}
	return fmt.Sprint(at)
}

func extents(t *testing.T, path string, from int64) string {
	t.Helper()
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	data, dataErr := unix.Seek(fd, from, unix.SEEK_DATA)
	hole, holeErr := unix.Seek(fd, from, unix.SEEK_HOLE)
	return fmt.Sprint("data=", data, dataErr, " hole=", hole, holeErr)
}

// dump prints a tree as text, so that a difference is readable.
func dump(t *testing.T, root string) string {
	t.Helper()
	var text strings.Builder
	firstName := map[uint64]string{} // keyed by inode number alone, which is how BuildKit finds hard links
	var walk func(dir string)
	walk = func(dir string) {
		for _, name := range list(t, filepath.Join(root, dir)) {
			name = filepath.Join(dir, name)
			path := filepath.Join(root, name)
			var stat unix.Stat_t
			if err := unix.Lstat(path, &stat); errors.Is(err, unix.ENOENT) {
				fmt.Fprintf(&text, "%q is listed but missing\n", name)
				continue
			} else {
				require.NoError(t, err)
			}
			fmt.Fprintf(&text, "%q %o %d:%d %s%s", name, stat.Mode, stat.Uid, stat.Gid, moment(stat.Mtim), xattrs(t, path))
			if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
				text.WriteString("\n")
				walk(name)
				continue
			}
			firstName[stat.Ino] = cmp.Or(firstName[stat.Ino], name)
			fmt.Fprintf(&text, " size=%d links=%d inode=%q device=%x %s\n", stat.Size, stat.Nlink, firstName[stat.Ino], stat.Rdev, contentOf(t, path, stat))
		}
	}
	walk("")
	return text.String()
}

func contentOf(t *testing.T, path string, stat unix.Stat_t) string {
	t.Helper()
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		content, err := readFile(path)
		require.NoError(t, err)
		return fmt.Sprintf("%.6x accessed=%s %s", sha256.Sum256(content), moment(stat.Atim), extents(t, path, stat.Size/2))
	case unix.S_IFLNK:
		target, err := os.Readlink(path)
		require.NoError(t, err)
		return fmt.Sprintf("-> %q", target)
	}
	return ""
}

func xattrs(t *testing.T, path string) (text string) {
	t.Helper()
	buffer := make([]byte, 4096)
	n, err := unix.Llistxattr(path, buffer)
	require.NoError(t, err)
	for _, name := range slices.Sorted(strings.FieldsFuncSeq(string(buffer[:n]), func(r rune) bool { return r == 0 })) {
		n, err := unix.Lgetxattr(path, name, buffer)
		require.NoError(t, err)
		text += fmt.Sprintf(" %s=%q", name, buffer[:n])
	}
	return text
}
