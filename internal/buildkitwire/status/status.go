// Package status asks a running lazylayerd how it serves its layers.
package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/builder"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
)

// Report lists the layers that a daemon has met since it started.
type Report = ledger.Report

// OfRoot asks the daemon or the snapshotter that was given dir as --root.
func OfRoot(ctx context.Context, dir string) (Report, error) {
	opened, err := os.Open(dir)
	if err != nil {
		return Report{}, err
	}
	defer opened.Close()
	return ask(ctx, "in "+dir, "unix", ledger.SocketIn(opened))
}

// OfAddress asks at a socket's path, unix://PATH or tcp://HOST:PORT. An empty
// address means this user's buildkitd, or else the system's.
func OfAddress(ctx context.Context, address string) (Report, error) {
	address = cmp.Or(address, builder.DefaultAddress())
	switch scheme, rest, hasScheme := strings.Cut(address, "://"); {
	case !hasScheme:
		return ask(ctx, "at "+address, "unix", address)
	case scheme == "unix" || scheme == "tcp":
		return ask(ctx, "at "+address, scheme, rest)
	default:
		return Report{}, fmt.Errorf("%q is not unix://PATH or tcp://HOST:PORT: run this command beside the daemon", address)
	}
}

func ask(ctx context.Context, where, network, address string) (Report, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	probe, err := dial(ctx, "") // gRPC would bury the cause
	if err != nil {
		return Report{}, fmt.Errorf("no daemon answers %s: %w; name one with --addr or --root", where, cause(err))
	}
	_ = probe.Close()
	connection, err := grpc.NewClient("passthrough:lazylayerd", grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(dial))
	if err != nil {
		return Report{}, err
	}
	defer connection.Close()
	report, err := ledger.Ask(ctx, connection)
	switch grpcstatus.Code(err) {
	case codes.OK:
		return report, nil
	case codes.Unimplemented:
		return report, fmt.Errorf("the daemon %s is not lazylayerd; if it uses our snapshotter, name that one's --addr or --root", where)
	default:
		return report, fmt.Errorf("the daemon %s gave no status (if it needs TLS, use --root): %w", where, err)
	}
}

func cause(err error) error {
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return failure.Err
	}
	return err
}
