package measure

import "github.com/lazylayer/lazylayer/internal/harness"

// Contender is a daemon, with the way that it uses the cache.
type Contender struct {
	Name    string
	Program harness.Program
	Config  string
	Wrapper []string
	// Cache names the contender's kind of cache. Empty means that it uses no cache.
	Cache string
	// Export holds the attributes of the cache exports. FirstExport holds extra attributes for the first export.
	Export, FirstExport string
	// Lazy contenders must not extract layers. Warm contenders keep their state between builds.
	Lazy, Warm bool
	// Profiled contenders are timed on the third build, which imports the cache that a second build exported.
	Profiled bool
	// Undisturbed contenders have a cache name for each job, and no build that fails.
	Undisturbed bool
	// LocalImport, if set, holds the attributes for importing a type=local copy of the cache. The build then exports
	// nothing.
	LocalImport string
	// OnGitHub contenders use a cache of type gha.
	OnGitHub bool
	// Snapshotter puts stock behind `lazylayerd snapshotter`.
	Snapshotter bool
	// ConvertedFrom is the contender whose cache `lazylayerd convert` turns into this contender's cache.
	ConvertedFrom *Contender
}

const (
	defaultExport = "ignore-error=false"
	plainExport   = "compression=zstd,compression-level=1"
	chunkedExport = "compression=zstd:chunked,compression-level=1"
	mountsExport  = chunkedExport + ",cache-mounts=true"
	readmeExport  = "compression=zstd:chunked,cache-mounts=true"
	overlayfs     = "[worker.oci]\nsnapshotter = 'overlayfs'\n"
	stargz        = "[worker.oci]\nsnapshotter = 'stargz'\n"
	stargzExport  = "compression=estargz,oci-mediatypes=true"
	force         = ",force-compression=true"
)

// These contenders run lazylayerd.
var (
	Lazylayer         = Contender{Name: "lazylayer", Program: harness.Lazylayerd, Cache: "chunked", Export: chunkedExport, Lazy: true}
	LazylayerProfiled = Contender{Name: "lazylayer-profiled", Program: harness.Lazylayerd, Cache: "chunked", Export: chunkedExport, Lazy: true, Profiled: true}
	LazylayerWarm     = Contender{Name: "lazylayer-warm", Program: harness.Lazylayerd, Cache: "chunked", Export: chunkedExport, Lazy: true, Warm: true}
	// LazylayerAtDefaultLevel is LazylayerProfiled with the README's flags.
	LazylayerAtDefaultLevel = Contender{Name: "lazylayer-level-3", Program: harness.Lazylayerd, Cache: "level-3", Export: "compression=zstd:chunked", Lazy: true, Profiled: true}
	// LazylayerOnPlain runs the user's unchanged command on stock's cache.
	LazylayerOnPlain = Contender{Name: "lazylayer-plain", Program: harness.Lazylayerd, Cache: "plain", Export: plainExport, Lazy: true}

	// LazylayerUpgrading runs a command that names no compression, as the action does.
	LazylayerUpgrading = Contender{
		Name: "lazylayer-upgrading", Program: harness.Lazylayerd, Wrapper: []string{"env", "LAZYLAYER_UPGRADE_CACHE=on"},
		Cache: "upgraded", Export: defaultExport, Lazy: true,
	}

	NoFUSE        = Contender{Name: "no-fuse", Program: harness.Lazylayerd, Wrapper: hideFUSE, Cache: "chunked", Export: chunkedExport}
	NoFUSEOnPlain = Contender{Name: "no-fuse-plain", Program: harness.Lazylayerd, Wrapper: hideFUSE, Cache: "plain", Export: plainExport}
)

// These contenders store cache mounts in the cache.
var (
	LazylayerWithMounts = Contender{Name: "lazylayer-mounts", Program: harness.Lazylayerd, Cache: "mounts", Export: mountsExport, Lazy: true, Profiled: true}
	// LazylayerAsInReadme is LazylayerWithMounts at the default compression level.
	LazylayerAsInReadme = Contender{
		Name: "lazylayer-readme", Program: harness.Lazylayerd, Cache: "readme", Export: readmeExport, Lazy: true, Profiled: true,
	}
	// LazylayerUndisturbed shows what LazylayerAsInReadme would take if nothing cost it a hit.
	LazylayerUndisturbed = Contender{
		Name: "lazylayer-undisturbed", Program: harness.Lazylayerd, Cache: "undisturbed", Export: readmeExport, Lazy: true, Undisturbed: true,
	}
	// LazylayerNewMounts is timed on the second build, for which no access profile exists yet.
	LazylayerNewMounts = Contender{Name: "lazylayer-new-mounts", Program: harness.Lazylayerd, Cache: "mounts", Export: mountsExport, Lazy: true}
)

// These contenders use a type=local cache.
var (
	LazylayerOnLocal = withLocalCache(Lazylayer, "lazylayer-local", "type=local")
	// LazylayerNotKeeping leaves the layers on the client.
	LazylayerNotKeeping = withLocalCache(Lazylayer, "lazylayer-not-keeping", "type=local,keep-layers=false")
	StockOnLocal        = withLocalCache(Stock, "stock-local", "type=local")
)

func withLocalCache(c Contender, name, attributes string) Contender {
	c.Name, c.LocalImport = name, attributes
	return c
}

// These contenders use a cache of type gha.
var (
	LazylayerOnGitHub = Contender{Name: "lazylayer-gha", Program: harness.Lazylayerd, Cache: "gha-chunked", Export: chunkedExport, OnGitHub: true, Lazy: true}
	StockOnGitHub     = Contender{Name: "stock-gha", Program: harness.Buildkitd, Config: overlayfs, Cache: "gha-plain", Export: plainExport, OnGitHub: true}
)

var hideFUSE = []string{"sh", "-c", `mount --bind /dev/null /dev/fuse && exec "$@"`, "sh"}

// These contenders are unmodified BuildKit with our snapshotter. They use the flags from the docs, except that
// SnapshotterOnPlain uses the user's unchanged flags.
var (
	Snapshotter = Contender{
		Name: "snapshotter", Program: harness.Buildkitd, Snapshotter: true, Cache: "converted", ConvertedFrom: &Stock, Export: plainExport + force, Lazy: true,
	}
	OldSnapshotter = Contender{
		Name: "snapshotter-0.27", Program: harness.OldBuildkitd, Snapshotter: true, Cache: "converted-0.27", ConvertedFrom: &OldStock, Export: plainExport + force, Lazy: true,
	}
	SnapshotterOnPlain = Contender{Name: "snapshotter-plain", Program: harness.Buildkitd, Snapshotter: true, Cache: "plain", Export: plainExport, Lazy: true}
)

// These are the peers to compare with, which are all unmodified BuildKit.
var (
	Stock     = Contender{Name: "stock", Program: harness.Buildkitd, Config: overlayfs, Cache: "plain", Export: plainExport}
	StockGzip = Contender{Name: "stock-gzip", Program: harness.Buildkitd, Config: overlayfs, Cache: "gzip", Export: defaultExport}
	OldStock  = Contender{Name: "stock-0.27", Program: harness.OldBuildkitd, Config: overlayfs, Cache: "plain-0.27", Export: plainExport}
	Recompute = Contender{Name: "recompute", Program: harness.Buildkitd, Config: overlayfs}
	Warm      = Contender{Name: "warm", Program: harness.Buildkitd, Config: overlayfs, Cache: "plain", Export: plainExport, Warm: true}
	Stargz    = Contender{Name: "stargz", Program: harness.Buildkitd, Config: stargz, Cache: "estargz", Export: stargzExport, FirstExport: force, Lazy: true}
	// Rented is what a builder with a persistent disk does: it keeps its state, and has no cache flags.
	Rented = Contender{Name: "rented", Program: harness.Buildkitd, Config: overlayfs, Warm: true}
	// ForcedZstd compresses the base image again, as lazylayer and stargz have to.
	ForcedZstd = Contender{Name: "forced-zstd", Program: harness.Buildkitd, Config: overlayfs, Cache: "forced", Export: plainExport, FirstExport: force}
	// StargzOnPlain has to extract layers, because a plain cache has no indexes.
	StargzOnPlain = Contender{Name: "stargz-plain", Program: harness.Buildkitd, Config: stargz, Cache: "plain", Export: plainExport}
	// StargzOnDemand fetches nothing that is not read.
	StargzOnDemand = Contender{
		Name: "stargz-on-demand", Program: harness.Buildkitd, Cache: "estargz", Export: stargzExport, FirstExport: force, Lazy: true,
		Config: stargz + "[worker.oci.stargzSnapshotter]\nno_background_fetch = true\nnoprefetch = true\n",
	}
)
