// Package sockets listens on unix sockets that only their owner can open.
package sockets

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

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
	private := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		controlErr := socket.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	return private.Listen(context.Background(), "unix", path)
}
