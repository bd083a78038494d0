package hooks

import (
	"context"

	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver/pb"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/outputs"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/report/explain"
)

// WrapFrontend takes the Dockerfile from a frontend's result. BuildKit runs the result's steps only afterwards.
func (h *Hooks) WrapFrontend(stock frontend.Frontend) frontend.Frontend {
	return hookedFrontend{stock, h}
}

type hookedFrontend struct {
	frontend.Frontend
	hooks *Hooks
}

func (f hookedFrontend) Solve(ctx context.Context, bridge frontend.FrontendLLBBridge, exec executor.Executor,
	options map[string]string, inputs map[string]*pb.Definition, sessionID string, sessions *session.Manager,
) (*frontend.Result, error) {
	users := f.hooks.Builds.Of([]string{sessionID})
	for _, build := range users {
		defer build.FrontendBegins()()
	}
	result, err := f.Frontend.Solve(ctx, bridge, exec, options, inputs, sessionID, sessions)
	if err == nil && result != nil {
		for _, build := range users {
			outputs.NoteEpoch(build, result.Metadata)
			build.Try(func() { explain.Of(build).AddInstructions(result, options, len(inputs) > 0) })
		}
	}
	return result, err
}
