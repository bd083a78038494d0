// Package relay is a proxy between an unmodified client and a distant builder. It forwards every call, except
// that it answers small Content/Read calls from read-ahead.
//
// Whoever can reach a relay has all the rights that the relay has at the builder.
package relay

import (
	"context"
	"fmt"
	"net"
	"strings"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
	"github.com/containerd/containerd/v2/defaults"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// Listen listens on tcp://HOST:PORT, or on an owner-only socket given as unix://PATH or a bare path.
func Listen(address string) (listener net.Listener, err error) {
	switch scheme, rest, hasScheme := strings.Cut(address, "://"); {
	case !hasScheme && !strings.Contains(address, ":"):
		listener, err = sockets.ListenPrivately(address)
	case scheme == "unix":
		listener, err = sockets.ListenPrivately(rest)
	case scheme == "tcp" && rest != "":
		listener, err = net.Listen("tcp", rest)
	default:
		return nil, fmt.Errorf("cannot listen on %q: it must be unix://PATH or tcp://HOST:PORT", address)
	}
	if err != nil {
		return nil, fmt.Errorf("listening on %q: %w", address, err)
	}
	return listener, nil
}

// Serve relays calls until ctx ends, which aborts the calls in progress. It closes the listener.
func Serve(ctx context.Context, listener net.Listener, builder grpc.ClientConnInterface) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	server := grpc.NewServer(
		grpc.ForceServerCodecV2(newCodec()),
		grpc.MaxRecvMsgSize(defaults.DefaultMaxRecvMsgSize),
		grpc.UnknownServiceHandler(func(_ any, client grpc.ServerStream) error { return pass(client, builder, nil) }),
	)
	ahead := newReadAhead(ctx, builder)
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: contentapi.Content_ServiceDesc.ServiceName,
		Streams: []grpc.StreamDesc{
			{StreamName: "Info", Handler: ahead.info},
			{StreamName: "Read", ServerStreams: true, Handler: ahead.read},
		},
	}, nil)
	context.AfterFunc(ctx, server.Stop)
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}
