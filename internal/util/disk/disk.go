// Package disk waits until writes have reached the disk.
package disk

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Sync writes one file, or the names in one directory, to disk.
func Sync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// SyncFilesystem writes the whole filesystem that holds path to disk.
func SyncFilesystem(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(file.Fd()))), file.Close())
}
