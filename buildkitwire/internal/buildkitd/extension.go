package buildkitd

import (
	"context"
	"path/filepath"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/signing"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/db/compaction"
	"github.com/moby/buildkit/worker"
	policy "github.com/moby/policy-helpers"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
)

// Daemon holds the parts of the daemon that are created before the worker.
type Daemon struct {
	Config   *config.Config
	Sessions *session.Manager
	// Started is closed after the controller and its worker.
	Started *Closers
	// Verifier checks the signatures of caches. It is nil unless the config asks for them.
	Verifier signing.VerifierProvider

	compaction []compaction.Config // none, or the one policy for all databases
	platforms  func() ([]ocispec.Platform, error)
}

func newDaemon(cfg *config.Config, t *telemetry, started *Closers) (d *Daemon, err error) {
	d = &Daemon{Config: cfg, Started: started}
	// Detecting platforms runs a program for each, which is most of the start-up.
	d.platforms = sync.OnceValues(func() ([]ocispec.Platform, error) { return workerPlatforms(cfg.Workers.OCI.Platforms) })
	go d.platforms() //nolint:errcheck // WorkerOptions asks again
	d.compaction, err = compactionPolicy(cfg, t)
	if err != nil {
		return nil, err
	}
	if rules := cfg.Cache.GHA; rules != nil && (rules.Sign != nil || rules.Verify.Required) {
		d.Verifier = sync.OnceValues(func() (*policy.Verifier, error) {
			return policy.NewVerifier(policy.Config{StateDir: filepath.Join(cfg.Root, "policy")})
		})
	}
	d.Sessions, err = session.NewManager()
	return d, err
}

// Extension supplies everything in which this daemon differs from buildkitd.
type Extension interface {
	// Worker returns the daemon's only worker.
	Worker() worker.Worker
	// RegistryHosts returns the hosts that pulls and pushes use.
	RegistryHosts() docker.RegistryHosts
	// DatabaseDir is where the cache keys and the build history are kept.
	DatabaseDir() string
	// WrapResults wraps the storage behind the cache keys.
	WrapResults(solver.CacheResultStorage) solver.CacheResultStorage
	// WrapFrontend wraps each frontend.
	WrapFrontend(frontend.Frontend) frontend.Frontend
	// WrapCache wraps each cache backend that has both an importer and an exporter.
	WrapCache(cacheType string, importer remotecache.ResolveCacheImporterFunc, exporter remotecache.ResolveCacheExporterFunc) (
		remotecache.ResolveCacheImporterFunc, remotecache.ResolveCacheExporterFunc)
	// WrapInlineCache wraps the inline backend, which has only an exporter.
	WrapInlineCache(remotecache.ResolveCacheExporterFunc) remotecache.ResolveCacheExporterFunc

	// Register adds gRPC services. The interceptors see errors before they are turned into statuses.
	Register(*grpc.Server)
	Intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error)
	InterceptStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error

	// Stop is called before the worker is closed.
	Stop() error
}
