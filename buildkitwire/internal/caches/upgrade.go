package caches

import (
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/util/compression"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
)

// Upgrade says which exports are written as zstd:chunked without asking for it, on the backends that are lazy.
type Upgrade struct {
	// Zstd is for those that ask for zstd. All is also for those that name no compression.
	Zstd, All bool
}

// appliesTo leaves out an export whose other attributes only fit the compression that it would have had.
func (u Upgrade) appliesTo(attrs map[string]string) bool {
	forbids := func(key string) bool {
		allows, err := BoolAttribute(attrs, key, true)
		return err == nil && !allows
	}
	switch attrs["compression"] {
	case compression.Zstd.String():
		return (u.Zstd || u.All) && !forbids("force-compression")
	case "":
		return u.All && !forbids("force-compression") && !forbids("oci-mediatypes") && attrs["compression-level"] == ""
	default:
		return false
	}
}

// replacesGzip reports whether an upgrade has taken the place of gzip. Some writers use that whatever they are asked.
func replacesGzip(attrs map[string]string, writer remotecache.Exporter) bool {
	return attrs["compression"] == "" || attrs["compression"] != compress.Name && writer.Config().Compression.Type == compression.Gzip
}
