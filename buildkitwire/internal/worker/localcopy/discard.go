package localcopy

import (
	"context"

	"github.com/moby/buildkit/client"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// discard prunes a snapshot's records and all their descendants.
func (s *Scheduler) discard(ctx context.Context, name string) error {
	own, err := compat.RecordsOf(ctx, s.Records, name)
	if err != nil {
		return err
	}
	all, err := s.Refs.DiskUsage(ctx, client.DiskUsageInfo{})
	if err != nil {
		return err
	}
	children := map[string][]string{}
	for _, record := range all {
		for _, parent := range record.Parents {
			children[parent] = append(children[parent], record.ID)
		}
	}
	var filters []string
	var add func(id string)
	add = func(id string) {
		filters = append(filters, "id=="+id)
		next := children[id]
		delete(children, id)
		for _, child := range next {
			add(child)
		}
	}
	for _, record := range own {
		add(record.ID)
	}
	if len(filters) == 0 { // an empty filter list would prune everything
		return nil
	}
	return s.Refs.Prune(ctx, nil, client.PruneInfo{All: true, Filter: filters})
}
