package caches

// Everything that we add to a cache is optional. Registries limit a manifest's size and its references, and buckets
// have policies and quotas, so a refused export is retried with fewer additions.

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"

	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// omission says which additions one attempt leaves out.
type omission struct {
	text                         string
	profiles, originals, indexes bool
}

// omissions is ordered from the smallest loss to the largest.
var omissions = []omission{
	{text: "its access profiles", profiles: true},
	{text: "the image's own blobs", originals: true},
	{text: "its access profiles and the image's own blobs", profiles: true, originals: true},
	{text: "its indexes, so its layers will be streamed", profiles: true, originals: true, indexes: true},
}

func (o omission) apply(chain []ocispec.Descriptor) []ocispec.Descriptor {
	if o.originals && slices.ContainsFunc(chain, chunked.IsOriginal) {
		return nil // the record stays, to show that the layer had an original
	}
	chain = slices.Clone(chain)
	for i, desc := range chain {
		if o.indexes && chunked.Is(desc) {
			desc = chunked.Announce(desc, nil)
		}
		if chain[i].Annotations = maps.Clone(desc.Annotations); o.profiles {
			delete(chain[i].Annotations, chunked.ProfileAnnotation)
		}
	}
	return chain
}

// writeWhatFits writes the cache, and retries with each omission in turn while the backend refuses it. If every attempt
// is refused, it returns the first error.
func (e *exporter) writeWhatFits(ctx context.Context) (map[string]string, error) {
	response, refusal := e.Exporter.Finalize(ctx)
	if !isRefusal(refusal) {
		return response, refusal
	}
	var whole [][]ocispec.Descriptor
	for _, remote := range e.remotes {
		whole = append(whole, remote.Descriptors)
	}
	refused := [][][]ocispec.Descriptor{whole}
	for _, o := range omissions {
		var chains [][]ocispec.Descriptor
		for i, remote := range e.remotes {
			remote.Descriptors = o.apply(whole[i])
			if o.indexes && slices.Contains(e.copies, remote) {
				remote.Descriptors = nil
			}
			chains = append(chains, remote.Descriptors)
		}
		if slices.ContainsFunc(refused, func(earlier [][]ocispec.Descriptor) bool { return reflect.DeepEqual(earlier, chains) }) {
			continue
		}
		response, err := e.Exporter.Finalize(ctx)
		if err == nil {
			Warn(ctx, "the cache is exported without "+o.text, refusal)
		}
		if !isRefusal(err) {
			return response, err
		}
		refused = append(refused, chains)
	}
	return nil, refusal
}

// isRefusal reports whether err is an HTTP error that a smaller cache might avoid.
func isRefusal(err error) bool {
	code := ranges.StatusOf(err)
	return code >= http.StatusBadRequest && code != http.StatusUnauthorized && !ranges.IsTemporaryStatus(code)
}

// Warn writes to the build's progress, and to the log.
func Warn(ctx context.Context, what string, cause error) {
	line := fmt.Sprintf("lazylayer: %s: %.400q", what, cause.Error())
	bklog.G(ctx).Warn(line)
	_ = progress.OneOff(ctx, line)(nil)
}
