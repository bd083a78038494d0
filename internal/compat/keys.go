package compat

import (
	"context"
	"errors"

	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/llbsolver/ops"
	"github.com/moby/buildkit/solver/pb"
)

// KeysOf returns BuildKit's cache key for a RUN or a file operation, and the functions that checksum its inputs.
// BuildKit needs no worker to compute these.
// See TestAssumeAStepsKeyFollowsFromItsDefinition.
func KeysOf(ctx context.Context, v solver.Vertex) (_ *solver.CacheMap, err error) {
	definition, _ := v.Sys().(*pb.Op)
	var op solver.Op
	switch typed := definition.GetOp().(type) {
	case *pb.Op_Exec:
		op, err = ops.NewExecOp(v, typed, definition.GetPlatform(), nil, nil, nil, nil, nil, nil, false)
	case *pb.Op_File:
		op, err = ops.NewFileOp(v, typed, nil, nil, nil)
	default:
		err = errors.New("the step is neither a RUN nor a file operation")
	}
	if err != nil {
		return nil, err
	}
	keys, _, err := op.CacheMap(ctx, nil, 0)
	return keys, err
}
