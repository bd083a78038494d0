package history

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	controlapi "github.com/moby/buildkit/api/services/control"
	"golang.org/x/sync/errgroup"
)

// maxLookups is how many records are requested concurrently.
const maxLookups = 32

type record = controlapi.BuildHistoryRecord

type selection struct {
	records []*record
	running []string
}

// choose returns the records that options selects, without duplicates and with their traces.
func (r remote) choose(ctx context.Context, options Options) (chosen selection, err error) {
	if options.All || len(options.Refs) == 0 {
		chosen, err = r.newest(ctx, options.All)
	} else {
		chosen.records, err = lookUpAll(ctx, options.Refs, r.named)
	}
	if err != nil {
		return chosen, err
	}
	seen := map[string]bool{}
	chosen.records = slices.DeleteFunc(chosen.records, func(found *record) (repeated bool) {
		repeated, seen[found.GetRef()] = seen[found.GetRef()], true
		return repeated
	})
	chosen.records, err = lookUpAll(ctx, chosen.records, r.finalized)
	return chosen, err
}

func lookUpAll[Key any](ctx context.Context, keys []Key, lookUp func(context.Context, Key) (*record, error)) ([]*record, error) {
	records := make([]*record, len(keys))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxLookups)
	for i, key := range keys {
		group.Go(func() (err error) {
			records[i], err = lookUp(ctx, key)
			return err
		})
	}
	return records, group.Wait()
}

func (r remote) newest(ctx context.Context, all bool) (chosen selection, err error) {
	request := &controlapi.BuildHistoryRequest{}
	if !all {
		request.Limit = 1
	}
	finished, running, err := r.list(ctx, request)
	switch {
	case err != nil:
		return chosen, err
	case len(finished) == 0 && len(running) > 0:
		return chosen, stillRunning(running[0])
	case len(finished) == 0:
		return chosen, errors.New("the builder has no build records")
	case !all:
		finished = finished[:1] // older builders ignore the limit
	}
	chosen.records = finished
	for _, build := range running {
		if all || newestFirst(build, finished[0]) < 0 {
			chosen.running = append(chosen.running, build.GetRef())
		}
	}
	return chosen, nil
}

func (r remote) named(ctx context.Context, ref string) (*record, error) {
	if count, isOffset := strings.CutPrefix(ref, "^"); isOffset {
		offset, err := strconv.ParseUint(count, 10, 30)
		if err != nil {
			return nil, fmt.Errorf("%q is no offset: ^0 is the newest build, and ^1 the one before", ref)
		}
		finished, _, err := r.list(ctx, &controlapi.BuildHistoryRequest{Limit: int32(offset) + 1})
		if err != nil {
			return nil, err
		}
		if int(offset) >= len(finished) {
			return nil, fmt.Errorf("there is no record %s: the builder has only %d", ref, len(finished))
		}
		return finished[offset], nil
	}
	if names := strings.Split(ref, "/"); len(names) == 3 {
		ref = names[2]
	}
	if ref == "" { // the builder would treat an empty ID as all records
		return nil, errors.New("a record's ID is empty")
	}
	return r.withID(ctx, ref)
}

func (r remote) withID(ctx context.Context, id string) (*record, error) {
	finished, running, err := r.list(ctx, &controlapi.BuildHistoryRequest{Ref: id})
	switch {
	case err != nil:
		return nil, fmt.Errorf("record %s: %w", id, err)
	case len(finished) > 0:
		return finished[0], nil
	case len(running) > 0:
		return nil, stillRunning(running[0])
	default:
		return nil, fmt.Errorf("the builder has no record %q; `buildctl debug histories` lists those that it has", id)
	}
}

func stillRunning(build *record) error {
	return fmt.Errorf("build %s is still running: export its record when it has finished", build.GetRef())
}

// finalized returns the record with its trace. It asks the builder to store the trace now, which the builder
// would otherwise do three seconds after the build.
func (r remote) finalized(ctx context.Context, found *record) (*record, error) {
	if found.GetTrace() != nil {
		return found, nil
	}
	// Send the current Pinned too, because a builder too old to know Finalize treats this request as setting Pinned.
	request := &controlapi.UpdateBuildHistoryRequest{Ref: found.GetRef(), Finalize: true, Pinned: found.GetPinned()}
	if _, err := r.control.UpdateBuildHistory(ctx, request); err != nil {
		return nil, fmt.Errorf("finalizing record %s: %w", found.GetRef(), explain(err))
	}
	return r.withID(ctx, found.GetRef())
}

// list returns the finished and the running builds, newest first.
func (r remote) list(ctx context.Context, request *controlapi.BuildHistoryRequest) (finished, running []*record, err error) {
	request.EarlyExit = true
	events, err := r.control.ListenBuildHistory(ctx, request)
	for err == nil {
		var event *controlapi.BuildHistoryEvent
		event, err = events.Recv()
		r.heard(0, 0)
		switch {
		case event.GetRecord() == nil:
		case event.GetType() == controlapi.BuildHistoryEventType_COMPLETE:
			finished = append(finished, event.GetRecord())
		case event.GetType() == controlapi.BuildHistoryEventType_STARTED:
			running = append(running, event.GetRecord())
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, nil, explain(err)
	}
	slices.SortStableFunc(finished, newestFirst)
	slices.SortStableFunc(running, newestFirst)
	return finished, running, nil
}

func newestFirst(a, b *record) int {
	return b.GetCreatedAt().AsTime().Compare(a.GetCreatedAt().AsTime())
}
