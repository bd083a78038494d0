package bases

// This file passes claims on from what a step reads to what it writes.

import (
	"context"
	"errors"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/solver"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
)

// RunStarts confirms the claims of a RUN's mounts, and gives them to the layers that it writes.
func (c *Claims) RunStarts(ctx context.Context, users []*builds.Build, mounts []executor.Mount) error {
	var records []cache.Ref
	for _, m := range mounts {
		if record, _ := compat.RefOf(m); record != nil {
			records = append(records, record)
		}
	}
	err := c.Confirm(ctx, users, records...)
	for _, record := range records {
		if _, isWritten := record.(cache.MutableRef); isWritten && record.GetRecordType() != client.UsageRecordTypeCacheMount {
			err = errors.Join(err, Inherit(record, records...))
		}
	}
	return err
}

// RunFileOp confirms the claims of a file operation's inputs, calls run, and gives them to the results.
func (c *Claims) RunFileOp(ctx context.Context, users []*builds.Build, inputs []solver.Result,
	run func() ([]solver.Result, error),
) ([]solver.Result, error) {
	var records []cache.Ref
	for _, input := range inputs {
		records = append(records, compat.RefOfResult(input))
	}
	if err := c.Confirm(ctx, users, records...); err != nil {
		return nil, err
	}
	results, err := run()
	if err != nil {
		return results, err
	}
	for _, result := range results {
		err = errors.Join(err, Inherit(compat.RefOfResult(result), records...))
	}
	if err != nil {
		for _, result := range results {
			compat.Release(ctx, result)
		}
		return nil, err
	}
	return results, nil
}

// Saved gives a result the claims of the record that its step wrote to, or of the records that it merges or compares.
func (c *Claims) Saved(result cache.ImmutableRef) error {
	if written, ok := result.GetEqualMutable(); ok {
		return add(result, written.GetString(claimsKey))
	}
	return add(result, compat.ValuesOfCombined(c.Records, result, claimsKey)...)
}
