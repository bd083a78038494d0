// Package account shows users the contents of the [layer.Table]: through the status service, as metrics, and as a
// summary of each build. It never changes the table.
//
// Users parse the JSON of its types and query its metrics by name.
package account

import (
	"context"
	"encoding/json"
	"errors"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// The service has one method, whose answer is a Report as JSON.
const (
	serviceName = "lazylayer.v1.Status"
	methodName  = "Get"
	socketName  = "lazylayer-status.sock"
)

// RegisterStatus adds the status service to a server.
func RegisterStatus(server *grpc.Server, table *layer.Table) {
	get := func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		if err := decode(&emptypb.Empty{}); err != nil {
			return nil, err
		}
		text, err := json.Marshal(table.Report(ctx))
		return wrapperspb.Bytes(text), err
	}
	methods := []grpc.MethodDesc{{MethodName: methodName, Handler: get}}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: serviceName, Methods: methods}, nil)
}

// AskStatus is the client of RegisterStatus.
func AskStatus(ctx context.Context, connection *grpc.ClientConn) (report layer.Report, err error) {
	var text wrapperspb.BytesValue
	err = connection.Invoke(ctx, "/"+serviceName+"/"+methodName, &emptypb.Empty{}, &text, grpc.MaxCallRecvMsgSize(64<<20))
	if err == nil {
		err = json.Unmarshal(text.GetValue(), &report)
	}
	return report, err
}

// SocketIn returns the path on which ServeIn listens. The path is valid only while stateDir is open.
func SocketIn(stateDir *os.File) string { return sockets.PathIn(stateDir, socketName) }

// ServeIn offers the service in a state directory that this process has locked.
func ServeIn(stateDir string, table *layer.Table) (stop func() error, err error) {
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	listener, err := sockets.ListenIn(dir, socketName)
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	server := grpc.NewServer()
	RegisterStatus(server, table)
	go func() { _ = server.Serve(listener) }()
	return func() error {
		server.Stop()
		_ = listener.Close() // in case Serve has not begun
		return dir.Close()
	}, nil
}
