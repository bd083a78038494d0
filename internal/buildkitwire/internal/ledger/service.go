package ledger

import (
	"context"
	"encoding/json"
	"errors"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/sockets"
)

// The service has one method, whose answer is a Report as JSON.
const (
	serviceName = "lazylayer.v1.Status"
	methodName  = "Get"
	socketName  = "lazylayer-status.sock"
)

// Register adds the status service to a server.
func (l *Ledger) Register(server *grpc.Server) {
	get := func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		if err := decode(&emptypb.Empty{}); err != nil {
			return nil, err
		}
		text, err := json.Marshal(l.Report(ctx))
		return wrapperspb.Bytes(text), err
	}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: serviceName, Methods: []grpc.MethodDesc{{MethodName: methodName, Handler: get}}}, nil)
}

// Ask is the client of Register.
func Ask(ctx context.Context, connection *grpc.ClientConn) (report Report, err error) {
	var text wrapperspb.BytesValue
	if err = connection.Invoke(ctx, "/"+serviceName+"/"+methodName, &emptypb.Empty{}, &text, grpc.MaxCallRecvMsgSize(64<<20)); err == nil {
		err = json.Unmarshal(text.GetValue(), &report)
	}
	return report, err
}

// SocketIn is where ServeIn listens, for as long as the directory is open.
func SocketIn(stateDir *os.File) string { return sockets.PathIn(stateDir, socketName) }

// ServeIn offers the service in a state directory that this process has locked.
func (l *Ledger) ServeIn(stateDir string) (stop func() error, err error) {
	dir, err := os.Open(stateDir)
	if err != nil {
		return nil, err
	}
	listener, err := sockets.ListenIn(dir, socketName)
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	server := grpc.NewServer()
	l.Register(server)
	go func() { _ = server.Serve(listener) }()
	return func() error {
		server.Stop()
		_ = listener.Close() // in case Serve has not begun
		return dir.Close()
	}, nil
}
