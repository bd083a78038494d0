package fs_test

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// mappedFileVariable turns the test binary into a program that maps a file. A separate process is needed
// because a page fault on a process's own mount could deadlock the process.
const mappedFileVariable = "LAZYLAYER_TEST_MAP"

func printMapped(path string) {
	file, err := os.Open(path)
	if err != nil {
		panic(err)
	}
	size, _ := file.Seek(0, unix.SEEK_END)
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err != nil {
		panic(err)
	}
	slices.Reverse(mapped) // touches both ends first, and writes to the private mapping
	fmt.Printf("%x\n", sha256.Sum256(mapped))
}

func TestProgramsSeeWhatTheyWouldOnDisk(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	shell, err := exec.LookPath("busybox")
	require.NoError(t, err)
	program, err := os.ReadFile(shell)
	require.NoError(t, err)
	lower := entries{
		harness.Dir("d", 0o750), harness.File("d/echo", 0o755, program), with(special(tar.TypeLink, "d/again", "d/echo"), func(h *tar.Header) { h.Mode = 0o755 }),
		harness.Symlink("d/link", "echo"),
		harness.File("d/zeros", 0o644, slices.Concat([]byte("a"), make([]byte, 5<<20), []byte("z"))), harness.Dir("many", 0o755),
	}
	for i := range 500 {
		lower = append(lower, file(fmt.Sprint("many/", i)))
	}
	upper := entries{harness.Dir("many", 0o755), file("many/.wh.7"), harness.File("mapped", 0o644, harness.Content(1, 700_001))}
	for _, format := range indexedFormats {
		t.Run(format.name, func(t *testing.T) {
			c := mountBothWays(t, servedLayer{lower, format, lazy}, servedLayer{upper, format, lazy})
			require.Empty(t, c.declined)
			run := func(root string) string {
				// The disk usage of directories and of runs of zeros depends on the filesystem, so it is not compared.
				command := exec.Command("/bin/sh", "-ec", `cd "$0"
					`+mappedFileVariable+`=mapped "$1"; d/echo executed
					find d many mapped -printf '%p %y %m %U %G %T@ %l\n' | sort | sha256sum
					du --apparent-size -k d/echo d/again d/zeros; du --inodes d many; [ $(du -k mapped | cut -f1) -gt 0 ]
					tar --sort=name --sparse --xattrs --pax-option=delete=ctime,delete=atime -cf - d many mapped | sha256sum
					cp -a --sparse=auto d "$2"; cat "$2/d/"* | sha256sum; stat -c %h "$2/d/echo"
					ls -a d; [ d/. -ef d ]; [ d/.. -ef . ]`, root, self, t.TempDir())
				output, err := harness.Output(command)
				require.NoError(t, err)
				return output
			}
			require.Equal(t, run(c.extracted), run(c.mounted))
			requireSeekableListing(t, c.mounted+"/many")
			requireSeekableListing(t, c.mounted+"/d") // only one layer has d, so overlayfs passes the seeks on to FUSE
		})
	}
}

// requireSeekableListing checks that a listing can be resumed at a saved offset, as telldir and seekdir do.
func requireSeekableListing(t *testing.T, dir string) {
	t.Helper()
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	readOn := func() (names []string, nextOffsets []int64) {
		for buffer := make([]byte, 512); ; {
			n, err := unix.Getdents(fd, buffer)
			require.NoError(t, err)
			if n == 0 {
				return names, nextOffsets
			}
			for record := buffer[:n]; len(record) > 0; record = record[binary.NativeEndian.Uint16(record[16:]):] {
				names, nextOffsets = append(names, unix.ByteSliceToString(record[19:])), append(nextOffsets, int64(binary.NativeEndian.Uint64(record[8:])))
			}
		}
	}
	all, offsets := readOn()
	require.Subset(t, all, []string{".", ".."})
	for _, i := range []int{len(all) / 2, 0, len(all) - 2} {
		_, err := unix.Seek(fd, offsets[i], unix.SEEK_SET)
		require.NoError(t, err)
		rest, _ := readOn()
		require.Equal(t, all[i+1:], rest)
	}
}
