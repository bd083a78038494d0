// Package sockets listens on unix sockets that only their owner can open. Whoever
// reaches one of ours can run builds or read layers: the mode is their only guard.
package sockets

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

var ownerOnly = net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
	controlErr := socket.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
	return errors.Join(controlErr, err)
}}

// ListenPrivately makes a socket that nobody else can open, not even for a moment.
func ListenPrivately(path string) (net.Listener, error) {
	if path == "" || strings.HasPrefix(path, "@") {
		return nil, errors.New("a socket needs a path: an abstract one is open to every user")
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != os.ModeSocket {
			return nil, errors.New("a file of that name is in the way")
		}
		if other, err := net.Dial("unix", path); err == nil {
			return nil, errors.Join(errors.New("another process is listening there"), other.Close())
		}
		_ = os.Remove(path) // binding reports it
	}
	return ownerOnly.Listen(context.Background(), "unix", path)
}

// PathIn goes through an open state directory, whose own path can be too long for an address.
func PathIn(stateDir *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", stateDir.Fd(), name)
}

// ListenIn takes the place of any socket there, so the caller must have locked the directory.
func ListenIn(stateDir *os.File, name string) (*net.UnixListener, error) {
	path := PathIn(stateDir, name)
	if err := os.Remove(path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	listener, err := ownerOnly.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}
