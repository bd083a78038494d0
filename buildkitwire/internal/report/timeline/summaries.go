package timeline

import (
	"context"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// keptFor gives a slow client time to read the rest of its progress.
const keptFor = time.Minute

// Summaries adds each build's summary to its clients' progress. BuildKit closes the progress before a build returns,
// so the summary has to be appended to the stream itself. The zero value is ready to use.
type Summaries struct {
	byRef syncmap.Map[string, *summary]
}

type summary struct {
	ready chan struct{}
	lines []string
	ended time.Time
}

// Expect announces that a build will have a summary. The returned function must be called exactly once.
func (s *Summaries) Expect(ref string) (deliver func(lines []string)) {
	expected := &summary{ready: make(chan struct{})}
	s.byRef.Store(ref, expected)
	return func(lines []string) {
		expected.lines, expected.ended = lines, time.Now()
		close(expected.ready)
		time.AfterFunc(keptFor, func() { s.byRef.CompareAndDelete(ref, expected) })
	}
}

// Serve handles a Status call, and then sends the summary.
func (s *Summaries) Serve(server any, stream grpc.ServerStream, handler grpc.StreamHandler) error {
	start, watched := time.Now(), &statusStream{ServerStream: stream}
	if err := handler(server, watched); err != nil {
		return err
	}
	expected, ok := s.byRef.Load(watched.ref)
	if !ok {
		return nil
	}
	select {
	case <-expected.ready:
	case <-stream.Context().Done():
		return context.Cause(stream.Context())
	}
	// A call that began after the build is a replay of its history, which has no summary.
	if len(expected.lines) == 0 || start.After(expected.ended) {
		return nil
	}
	id, now := digest.FromString("lazylayer summary "+watched.ref).String(), timestamppb.Now()
	heading := &controlapi.Vertex{Digest: id, Name: "lazylayer: where the time went", Started: now, Completed: now}
	update := &controlapi.StatusResponse{Vertexes: []*controlapi.Vertex{heading}}
	for _, line := range expected.lines {
		row := &controlapi.VertexStatus{ID: line, Vertex: id, Timestamp: now, Started: now, Completed: now}
		update.Statuses = append(update.Statuses, row)
	}
	return stream.SendMsg(update)
}

// statusStream notes which build the client asks about.
type statusStream struct {
	grpc.ServerStream
	ref string
}

func (s *statusStream) RecvMsg(message any) error {
	err := s.ServerStream.RecvMsg(message)
	if request, ok := message.(*controlapi.StatusRequest); ok {
		s.ref = request.GetRef()
	}
	return err
}
