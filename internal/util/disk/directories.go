package disk

import (
	"errors"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// FirstNames returns at most two of the names in dir. It leaves the directory's access time as it is.
func FirstNames(dir string) ([]string, error) {
	opened, err := os.OpenFile(dir, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_NOATIME, 0)
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	names, err := opened.Readdirnames(2)
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	return names, err
}

// Empty removes the contents of dir, but not dir itself.
func Empty(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
	}
	return err
}
