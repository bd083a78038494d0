package builds

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/distribution/reference"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/profiles"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
	"github.com/lazylayer/lazylayer/internal/steplist"
)

// jobOf identifies a build among those that share a cache. Its ID covers no argument's value and no image's tag, because
// those often name the commit.
func jobOf(request *controlapi.SolveRequest) sharedcache.Job {
	options := request.GetFrontendAttrs()
	file := cmp.Or(options["filename"], "Dockerfile")
	name := strings.Fields(strings.Join([]string{path.Base(file), options["target"], options["platform"]}, " "))
	var names, directories, images []string
	for _, key := range slices.Sorted(maps.Keys(options)) {
		if strings.HasPrefix(key, "build-arg:") || strings.HasPrefix(key, "context:") {
			names = append(names, key)
		} else if strings.HasPrefix(key, "vcs:localdir:") { // buildx gives the directories within their repository
			directories = append(directories, key+"="+options[key])
		}
	}
	for _, output := range request.GetExporters() {
		for image := range strings.SplitSeq(output.GetAttrs()["name"], ",") {
			if named, err := reference.ParseNormalizedNamed(image); err == nil {
				names, images = append(names, named.Name()), append(images, named.String())
			}
		}
	}
	job := sharedcache.Job{ID: steplist.HashOf(slices.Concat([]string{file}, name, sortedSet(names), directories)...)}
	if len(directories) > 0 {
		job.Project = steplist.HashOf(directories...)
	} else if len(images) > 0 {
		job.Project = steplist.HashOf(sortedSet(images)...)
	}
	const maxNameLength = 200
	text := strings.Join(name, " ")
	job.Name = strings.ToValidUTF8(text[:min(len(text), maxNameLength)], "")
	return job
}

func sortedSet(all []string) []string { return slices.Compact(slices.Sorted(slices.Values(all))) }

// ImportedBuilds returns the summaries of the builds in all imported caches.
func (b *Build) ImportedBuilds() (all []sharedcache.Summary) {
	for _, cache := range b.imported() {
		all = append(all, cache.Builds()...)
	}
	return all
}

// ImportedSnapshot returns what a name held when the build imported it.
func (b *Build) ImportedSnapshot(name string) (sharedcache.Snapshot, bool) {
	for _, cache := range b.imported() {
		for _, snapshot := range cache.Snapshots() {
			if snapshot.Name == name {
				return snapshot, true
			}
		}
	}
	return sharedcache.Snapshot{}, false
}

// ImportedProfile returns the access profile that the imported caches have for a blob.
func (b *Build) ImportedProfile(blob digest.Digest) (profile string) {
	for _, cache := range b.imported() {
		profile = profiles.Merge(profile, chunked.ProfileOf(cache.Blobs()[blob].Descriptor))
	}
	return profile
}

// CountExports returns how many caches of a type the build exports.
func (b *Build) CountExports(cacheType string) (count int) {
	for _, cache := range b.Request.GetCache().GetExports() {
		if cache.GetType() == cacheType {
			count++
		}
	}
	return count
}
