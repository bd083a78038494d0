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

// frame is a message that stays encoded, so that calls newer than this program pass too.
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

// pass carries one call of any kind, with its headers, status, deadline and cancellation.
// If the call's only request has been received already, it is given as request.
func pass(client grpc.ServerStream, connection grpc.ClientConnInterface, request *frame) error {
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(client.Context(), headerOf(client)))
	defer cancel()
	method, _ := grpc.MethodFromServerStream(client)
	builder, err := connection.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method, grpc.ForceCodecV2(newCodec()))
	if err != nil {
		return err
	}
	go func() {
		// A failed send shows in the response, and a failed receive ends ctx.
		if request != nil {
			_ = builder.SendMsg(*request)
		} else if received, _ := copyMessages(builder, client); !errors.Is(received, io.EOF) {
			return
		}
		_ = builder.CloseSend()
	}()
	// Clients wait for the header of a stream that may then be silent for long.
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
	header.Delete("grpc-accept-encoding") // compression is each hop's own matter
	return header
}

type messageStream interface {
	SendMsg(message any) error
	RecvMsg(message any) error
}

// copyMessages ends with an error on one side or the other.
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
