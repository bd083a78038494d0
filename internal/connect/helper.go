package connect

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
)

type dialer = func(context.Context, string) (net.Conn, error)

// throughHelper dials with a command, such as ssh, that may end before anything is written to it.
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

// Write leaves the command's end to the reader, which alone gets its status and last words.
func (p helperPipes) Write(data []byte) (int, error) {
	n, err := p.Conn.Write(data)
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, os.ErrClosed) { // the second if the reader has already waited for the command
		return len(data), nil
	}
	return n, err
}
