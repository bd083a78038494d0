package harness

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// FreeAddress reserves a loopback address until this process ends. The address refuses connections, except while
// the caller's server listens on it.
//
// The reservation is a socket that is bound but does not listen, so the kernel gives its port to no other test.
// A server can still bind the port by number if it sets SO_REUSEADDR, as Go and Node do.
func FreeAddress() (string, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	reuseErr := unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	bindErr := unix.Bind(socket, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}})
	bound, nameErr := unix.Getsockname(socket)
	if err := errors.Join(reuseErr, bindErr, nameErr); err != nil {
		return "", errors.Join(err, unix.Close(socket))
	}
	return fmt.Sprintf("127.0.0.1:%d", bound.(*unix.SockaddrInet4).Port), nil
}
