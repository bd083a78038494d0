package images

// This file divides a cache among the jobs that share it.

import (
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// InspectedJob is what one job's builds have in a cache, without their cache mounts.
type InspectedJob struct {
	// ID tells apart the jobs that have the same name.
	ID     steplist.Hash `json:"id"`
	Name   string        `json:"name"`
	Builds int           `json:"builds"`
	// Size counts each of the job's blobs once, and OwnSize those that no other job has.
	Size    int64 `json:"size"`
	OwnSize int64 `json:"ownSize"`
	// Used and HasFailed are those of the job's last build.
	Used      time.Time `json:"used"`
	HasFailed bool      `json:"failed,omitempty"`
}

// jobsOf returns the most recently used job first.
func jobsOf(source contents) (jobs []InspectedJob) {
	positions, users := map[steplist.Hash]int{}, map[digest.Digest]map[int]bool{}
	sizes := map[digest.Digest]int64{}
	for _, build := range source.builds {
		if build.Used.IsZero() {
			continue
		} else if _, ok := positions[build.ID]; !ok {
			positions[build.ID] = len(jobs)
			jobs = append(jobs, InspectedJob{ID: build.ID, Name: build.Name, Used: build.Used, HasFailed: build.HasFailed})
		}
		jobs[positions[build.ID]].Builds++
		for position := range build.Layers() {
			l := source.layers[position]
			if users[l.Digest] == nil {
				users[l.Digest], sizes[l.Digest] = map[int]bool{}, l.Size
			}
			users[l.Digest][positions[build.ID]] = true
		}
	}
	for blob, having := range users {
		for job := range having {
			jobs[job].Size += sizes[blob]
			if len(having) == 1 {
				jobs[job].OwnSize += sizes[blob]
			}
		}
	}
	return jobs
}

// latestLayers reports whether a layer, by its position, is of the last build that has succeeded. All of an image's are.
func (c contents) latestLayers() func(position int) bool {
	for _, build := range c.builds {
		if layers := build.Layers(); !build.HasFailed && len(layers) > 0 {
			return func(position int) bool { return layers[position] != "" }
		}
	}
	return func(int) bool { return true }
}
