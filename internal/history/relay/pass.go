package relay

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
)

// frame is a message that is not decoded, so that the relay can also forward calls newer than this program.
type frame []byte

// codec leaves frames as they are.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(proto.Name)} }

func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	if raw, ok := message.(frame); ok {
		return mem.BufferSlice{mem.SliceBuffer(raw)}, nil
	}
	return c.CodecV2.Marshal(message)
}

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	if raw, ok := message.(*frame); ok {
		*raw = data.Materialize()
		return nil
	}
	return c.CodecV2.Unmarshal(data, message)
}

// pass forwards one call of any kind, with its headers, status, deadline and cancellation. If the call's only
// request message has already been received, pass it as request.
func pass(client grpc.ServerStream, connection grpc.ClientConnInterface, request *frame) error {
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(client.Context(), headerOf(client)))
	defer cancel()
	method, _ := grpc.MethodFromServerStream(client)
	bothWays := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	builder, err := connection.NewStream(ctx, bothWays, method, grpc.ForceCodecV2(newCodec()))
	if err != nil {
		return err
	}
	go func() {
		// Errors need no handling here: a failed send shows in the response, and a failed receive cancels ctx.
		if request != nil {
			_ = builder.SendMsg(*request)
		} else if received, _ := copyMessages(builder, client); !errors.Is(received, io.EOF) {
			return
		}
		_ = builder.CloseSend()
	}()
	// Forward the header at once, because clients wait for it and the stream may then be silent for a long time.
	if header, _ := builder.Header(); header != nil {
		if err := client.SendHeader(header); err != nil {
			return err
		}
	}
	received, sent := copyMessages(client, builder)
	if sent != nil {
		return sent
	}
	client.SetTrailer(builder.Trailer())
	if errors.Is(received, io.EOF) {
		return nil
	}
	return received
}

func headerOf(client grpc.ServerStream) metadata.MD {
	header, _ := metadata.FromIncomingContext(client.Context())
	header.Delete("grpc-accept-encoding") // each hop negotiates its own compression
	return header
}

type messageStream interface {
	SendMsg(message any) error
	RecvMsg(message any) error
}

// copyMessages copies messages until receiving or sending fails.
func copyMessages(to, from messageStream) (receiveErr, sendErr error) {
	for {
		var message frame
		if err := from.RecvMsg(&message); err != nil {
			return err, nil
		}
		if err := to.SendMsg(message); err != nil {
			return nil, err
		}
	}
}
