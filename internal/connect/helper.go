package connect

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
)

type dialer = func(context.Context, string) (net.Conn, error)

// throughHelper wraps the dialer of a helper command, such as ssh, that may exit before anything is written to it.
func throughHelper(dial dialer) dialer {
	return func(ctx context.Context, address string) (net.Conn, error) {
		pipes, err := dial(ctx, address)
		if err != nil {
			return nil, err
		}
		return helperPipes{pipes}, nil
	}
}

type helperPipes struct{ net.Conn }

// Write ignores errors caused by the command's exit. Read reports the exit instead, because only Read gets the
// command's status and error output.
func (p helperPipes) Write(data []byte) (int, error) {
	n, err := p.Conn.Write(data)
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, os.ErrClosed) { // ErrClosed once Read has waited for the command
		return len(data), nil
	}
	return n, err
}
