// Command fileops runs inside the tests' build steps, and makes the system calls that busybox cannot.
//
//	fileops random DIR SEED COUNT              applies random operations to DIR, and prints their results
//	fileops dump DIR                           prints everything about DIR that a cache mount must keep
//	fileops rename OLD NEW                     calls rename(2), and never copies as mv does
//	fileops lock KIND FILE COMMAND...          runs COMMAND while it holds a lock of KIND flock, fcntl or ofd
//	fileops trylock KIND FILE                  prints the result of asking for that lock without waiting
//	fileops map FILE OFFSET TEXT COMMAND...    writes TEXT to a shared map, runs COMMAND, and prints what is there then
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("fileops: too few arguments")
	}
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		log.Fatalf("fileops %s: %v", os.Args[1], err)
	}
}

func run(command string, arguments []string) error {
	switch count := len(arguments); {
	case command == "random" && count == 3:
		return applyRandom(arguments[0], number(arguments[1]), number(arguments[2]))
	case command == "dump" && count == 1:
		return dump(arguments[0])
	case command == "rename" && count == 2:
		return unix.Rename(arguments[0], arguments[1])
	case command == "lock" && count > 2:
		if err := lock(arguments[0], arguments[1], true); err != nil {
			return err
		}
		return execute(arguments[2:])
	case command == "trylock" && count == 2:
		fmt.Println(outcome(lock(arguments[0], arguments[1], false)))
		return nil
	case command == "map" && count > 3:
		return writeToMap(arguments[0], number(arguments[1]), arguments[2], arguments[3:])
	}
	return errors.New("unknown command, or wrong number of arguments")
}

func number(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		log.Fatal("fileops: ", err)
	}
	return n
}

// outcome returns "ok", or the name of the errno.
func outcome(err error) string {
	var errno unix.Errno
	if errors.As(err, &errno) {
		return unix.ErrnoName(errno)
	} else if err != nil {
		return err.Error()
	}
	return "ok"
}

func execute(line []string) error {
	command := exec.Command(line[0], line[1:]...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	return command.Run()
}

// lock takes an exclusive lock, which lasts until the process exits.
func lock(kind, path string, waits bool) error {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	flock, fcntl, ofd := unix.LOCK_EX|unix.LOCK_NB, unix.F_SETLK, unix.F_OFD_SETLK
	if waits {
		flock, fcntl, ofd = unix.LOCK_EX, unix.F_SETLKW, unix.F_OFD_SETLKW
	}
	switch kind {
	case "flock":
		return unix.Flock(fd, flock)
	case "fcntl":
		return unix.FcntlFlock(uintptr(fd), fcntl, &unix.Flock_t{Type: unix.F_WRLCK})
	case "ofd":
		return unix.FcntlFlock(uintptr(fd), ofd, &unix.Flock_t{Type: unix.F_WRLCK})
	}
	return fmt.Errorf("%q is no kind of lock", kind)
}

// writeToMap closes the file before it writes, and never calls msync. The write must last all the same.
func writeToMap(path string, offset int, text string, command []string) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	memory, err := unix.Mmap(int(file.Fd()), 0, offset+len(text), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	copy(memory[offset:], text)
	err = execute(command)
	fmt.Printf("the map has %s\n", memory[offset:])
	return err
}
