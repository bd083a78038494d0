package caches

import (
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/util/compression"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
)

// Upgrade says which exports to lazy backends are written as zstd:chunked although they do not ask for it.
type Upgrade struct {
	// Zstd upgrades exports that ask for zstd. All also upgrades exports that name no compression.
	Zstd, All bool
}

// appliesTo reports whether to upgrade an export. It is false if the export's other attributes only suit the original
// compression.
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

// replacedGzip returns the compression that an upgraded export would otherwise have used, if that is gzip. Some
// writers use gzip whatever the attributes ask for.
func replacedGzip(attrs map[string]string, writer remotecache.Exporter) (compression.Config, bool) {
	if fixed := writer.Config().Compression; fixed.Type == compression.Gzip {
		return fixed, attrs["compression"] != compress.Name
	}
	asked, err := compression.ParseAttributes(attrs) // fails for zstd:chunked
	return asked, err == nil && asked.Type == compression.Gzip
}
