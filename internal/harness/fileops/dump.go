package main

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// dump prints a line for each name in dir. A hard link's line has the first name of its file.
func dump(dir string) error {
	if err := os.Chdir(dir); err != nil {
		return err
	}
	firstNames := map[uint64]string{}
	return filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &stat)); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		if firstNames[stat.Ino] == "" {
			firstNames[stat.Ino] = path
		}
		var content string
		switch entry.Type() {
		case 0:
			content, err = describeContent(path)
		case fs.ModeSymlink:
			content, err = os.Readlink(path)
		}
		xattrs, xattrsErr := describeXattrs(path)
		fmt.Println("dump", path, entry.Type(), describeStat(&stat), "file="+firstNames[stat.Ino], content, xattrs)
		return errors.Join(err, xattrsErr)
	})
}

// describeStat leaves out what differs between two plain directories with the same history.
func describeStat(stat *unix.Stat_t) string {
	text := fmt.Sprintf("%o %d:%d links=%d time=%s", stat.Mode, stat.Uid, stat.Gid, stat.Nlink, describeTime(stat.Mtim))
	if stat.Mode&unix.S_IFMT != unix.S_IFDIR {
		text += fmt.Sprint(" size=", stat.Size)
	}
	return text
}

// describeTime hides the times that come from the clock. No operation sets a time within a year of the present.
func describeTime(at unix.Timespec) string {
	date := time.Unix(at.Unix())
	if time.Since(date).Abs() < 365*24*time.Hour {
		return "recent"
	}
	return date.UTC().Format(time.RFC3339Nano)
}

func describePath(path string) string {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return outcome(err)
	}
	return describeStat(&stat)
}

func describeDescriptor(fd int) string {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return outcome(err)
	}
	return describeStat(&stat)
}

func hash(data []byte) string { return fmt.Sprintf("%d:%.6x", len(data), sha256.Sum256(data)) }

// describeContent lists holes only for the files in sparseDir. Elsewhere they depend on the page cache, because ext4
// reports allocated space as a hole until it is read.
func describeContent(path string) (string, error) {
	holes, holesErr := findHoles(path)
	data, err := os.ReadFile(path)
	if err := errors.Join(err, holesErr); err != nil {
		return "", err
	}
	for _, hole := range holes {
		if hole[1] > int64(len(data)) || len(bytes.Trim(data[hole[0]:hole[1]], "\x00")) > 0 {
			return "", fmt.Errorf("%s has no zeros in its hole %v", path, hole)
		}
	}
	if filepath.Dir(path) == sparseDir {
		return fmt.Sprint(hash(data), " holes=", holes), nil
	}
	return hash(data), nil
}

// findHoles returns the start and end of each hole.
func findHoles(path string) (holes [][2]int64, _ error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	size, err := file.Seek(0, unix.SEEK_END)
	for end := int64(0); err == nil && end < size; {
		var start int64
		if start, err = file.Seek(end, unix.SEEK_HOLE); err != nil || start == size {
			break
		}
		if end, err = file.Seek(start, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			end, err = size, nil
		} else if err == nil && end <= start {
			err = fmt.Errorf("%s has both a hole and data at %d", path, start)
		}
		holes = append(holes, [2]int64{start, end})
	}
	return holes, err
}

func describeXattrs(path string) (string, error) {
	buffer := make([]byte, 4096)
	length, err := unix.Llistxattr(path, buffer)
	if err != nil {
		return "", fmt.Errorf("listxattr %s: %w", path, err)
	}
	names := strings.FieldsFunc(string(buffer[:length]), func(r rune) bool { return r == 0 })
	slices.Sort(names)
	var pairs []string
	for _, name := range names {
		if name == "security.selinux" { // belongs to the machine
			continue
		}
		if length, err = unix.Lgetxattr(path, name, buffer); err != nil {
			return "", fmt.Errorf("getxattr %s %s: %w", path, name, err)
		}
		pairs = append(pairs, fmt.Sprintf("%s=%x", name, buffer[:length]))
	}
	return fmt.Sprint(pairs), nil
}
