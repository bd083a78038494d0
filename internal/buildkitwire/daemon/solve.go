package daemon

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/util/bklog"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/summary"
)

// summaryKey is where a client's --metadata-file has the summary.
const summaryKey = "lazylayer.summary"

// solve runs one build.
func (b *builder) solve(ctx context.Context, request *controlapi.SolveRequest, handler grpc.UnaryHandler) (*controlapi.SolveResponse, error) {
	if err := outputs.ApplyInlineCompression(request); err != nil {
		return nil, err
	}
	isErrand := request.GetInternal() // a client's own, such as a probe
	check := func() error { return nil }
	if b.lazy != nil {
		if !isErrand {
			defer b.lazy.Grace().Building()()
		}
		_, done := b.lazy.Completer().Busy()
		defer done()
		if len(request.GetExporters()) > 0 { // they read layers outside any step
			check = b.lazy.Guard()
		}
	}
	ctx, build, end := b.builds.Begin(ctx, request.GetSession())
	defer end()
	sumUp := summary.Begin(b.ledger, build, request.GetRef())
	for _, cache := range request.GetCache().GetImports() {
		if cache.GetType() == "registry" {
			b.caches.Anticipate(ctx, request.GetSession(), cache.GetAttrs())
		}
	}

	result, err := handler(ctx, request)
	if err == nil {
		err = check()
	}
	response, _ := result.(*controlapi.SolveResponse)
	if !isErrand {
		patience, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		b.publish(ctx, sumUp(patience, err == nil), response)
	}
	return response, b.explain(ctx, err, build.Start)
}

// publish is done before the build returns, since a daemonless builder is stopped right after.
func (b *builder) publish(ctx context.Context, s summary.Summary, response *controlapi.SolveResponse) {
	bklog.G(ctx).WithField("ref", s.Ref).Info(s)
	if response != nil {
		if response.ExporterResponse == nil {
			response.ExporterResponse = map[string]string{}
		}
		response.ExporterResponse[summaryKey] = base64.StdEncoding.EncodeToString(s.JSON())
	}
	if b.settings.summaryFile != "" {
		if err := summary.Append(b.settings.summaryFile, append(s.JSON(), '\n')); err != nil {
			bklog.G(ctx).Warnf("--%s: %v", summaryFileName, err)
		}
	}
}

// explain adds the layer and the cause where BuildKit itself was the reader, as in COPY or
// an export, and so got nothing but an errno. It then says if another try is likely to work.
func (b *builder) explain(ctx context.Context, err error, since time.Time) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	isNamed := func(errno syscall.Errno) bool { return strings.Contains(text, errno.Error()) }
	if b.lazy != nil && slices.ContainsFunc([]syscall.Errno{syscall.EIO, syscall.ENOTCONN, syscall.ECONNABORTED}, isNamed) {
		if cause := b.lazy.ReadFailureSince(since); cause != nil && !strings.Contains(text, cause.Error()) {
			err = fmt.Errorf("%w: reading a lazy layer failed: %w", err, cause)
		}
	}
	return b.builds.MarkGone(ctx, err)
}
