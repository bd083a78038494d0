package measure

import "github.com/lazylayer/lazylayer/internal/harness"

// Contender is a daemon, with the way that it uses the cache.
type Contender struct {
	Name    string
	Program harness.Program
	Config  string
	// Cache names the repository of its cache. Empty means that it has none.
	Cache string
	// Export holds the attributes of its cache exports, and FirstExport more for the first.
	Export, FirstExport string
	// Lazy contenders must not extract, and Warm ones keep their state between builds.
	Lazy, Warm bool
}

const (
	plainExport  = "compression=zstd,compression-level=1"
	overlayfs    = "[worker.oci]\nsnapshotter = 'overlayfs'\n"
	stargz       = "[worker.oci]\nsnapshotter = 'stargz'\n"
	stargzExport = "compression=estargz,oci-mediatypes=true"
	stargzForce  = ",force-compression=true"
)

// The contenders. All but Lazylayer are unmodified BuildKit.
var (
	Lazylayer = Contender{Name: "lazylayer", Program: harness.Lazylayerd, Cache: "chunked", Export: "compression=zstd:chunked,compression-level=1", Lazy: true}
	Stock     = Contender{Name: "stock", Program: harness.Buildkitd, Config: overlayfs, Cache: "plain", Export: plainExport}
	OldStock  = Contender{Name: "stock-0.27", Program: harness.OldBuildkitd, Config: overlayfs, Cache: "plain-0.27", Export: plainExport}
	Recompute = Contender{Name: "recompute", Program: harness.Buildkitd, Config: overlayfs}
	Warm      = Contender{Name: "warm", Program: harness.Buildkitd, Config: overlayfs, Cache: "plain", Export: plainExport, Warm: true}
	Stargz    = Contender{Name: "stargz", Program: harness.Buildkitd, Config: stargz, Cache: "estargz", Export: stargzExport, FirstExport: stargzForce, Lazy: true}
	// StargzOnDemand fetches nothing that is not read.
	StargzOnDemand = Contender{
		Name: "stargz-on-demand", Program: harness.Buildkitd, Cache: "estargz", Export: stargzExport, FirstExport: stargzForce, Lazy: true,
		Config: stargz + "[worker.oci.stargzSnapshotter]\nno_background_fetch = true\nnoprefetch = true\n",
	}
)
