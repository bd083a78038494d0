// Package status asks a running lazylayerd how it serves its layers. The report contains text from another process,
// so it must be escaped before it is printed.
package status

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/internal/account"
	"github.com/lazylayer/lazylayer/internal/connect"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// OfRoot requests the report of the daemon or snapshotter whose --root is dir.
func OfRoot(ctx context.Context, dir string, timeout time.Duration) (layer.Report, error) {
	opened, err := os.Open(dir)
	if err != nil {
		return layer.Report{}, err
	}
	defer opened.Close()
	report, err := Of(ctx, connect.Endpoint{Address: account.SocketIn(opened), Timeout: timeout})
	if err != nil {
		err = fmt.Errorf("in the state directory %s: %w", dir, err)
	}
	return report, err
}

// Of requests the report of a daemon or snapshotter at the address that its clients use.
func Of(ctx context.Context, daemon connect.Endpoint) (layer.Report, error) {
	connection, err := daemon.Connect(ctx)
	if err != nil {
		return layer.Report{}, err
	}
	defer connection.Close()
	if daemon.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, daemon.Timeout)
		defer cancel()
	}
	report, err := account.AskStatus(ctx, connection)
	switch grpcstatus.Code(err) {
	case codes.OK:
		return report, nil
	case codes.Unimplemented:
		return report, errors.New("that daemon is not lazylayerd; if it uses our snapshotter, name that one's --addr or --root")
	default:
		return report, fmt.Errorf("the daemon gave no status: %w", err)
	}
}
