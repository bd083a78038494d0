// Package sockets listens on unix sockets that only their owner can open. Anyone who can open one of these
// sockets can run builds or read layers, and the file mode is their only protection.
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
		_ = os.Remove(path) // if this fails, Listen reports an error
	}
	return ownerOnly.Listen(context.Background(), "unix", path)
}

// PathIn returns a short path to name through an open state directory, because the directory's real path can be
// too long for a socket address.
func PathIn(stateDir *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", stateDir.Fd(), name)
}

// ListenIn listens on a socket in the state directory. It replaces any existing socket, so the caller must have
// locked the directory.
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
