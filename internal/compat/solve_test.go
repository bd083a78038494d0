package compat_test

import (
	"context"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/cache/remotecache"
	"github.com/moby/buildkit/cache/remotecache/local"
	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/client/llb"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/frontend"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/bboltcachestorage"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/worker"
	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	"google.golang.org/grpc"

	"github.com/lazylayer/lazylayer/internal/compat"
)

type solveMark struct{}

// hookedWorker records how a whole build calls the hooks that we use.
type hookedWorker struct {
	worker.Worker
	wrappedOps, askedForBlobs, markedLoads, markedExports, sawOptionBelow, sessionsAtExport, sameKeys, foundSteps atomic.Int32
	stepSessions                                                                                                  atomic.Pointer[session.Group]
	lastResults                                                                                                   atomic.Pointer[compat.StepResults]
	completed                                                                                                     map[digest.Digest]string // the names in the progress
}

var _ compat.Worker = (*hookedWorker)(nil)

func countIfMarked(ctx context.Context, count *atomic.Int32) {
	if ctx.Value(solveMark{}) != nil {
		count.Add(1)
	}
}

func (w *hookedWorker) GetRemotes(ctx context.Context, ref cache.ImmutableRef, create bool, config cacheconfig.RefConfig, all bool, group session.Group) ([]*solver.Remote, error) {
	w.askedForBlobs.Add(1)
	w.sessionsAtExport.Store(int32(len(session.AllSessionIDs(*w.stepSessions.Load()))))
	return ref.GetRemotes(ctx, create, config, all, group)
}

func (w *hookedWorker) LoadRef(ctx context.Context, id string, hidden bool) (cache.ImmutableRef, error) {
	countIfMarked(ctx, &w.markedLoads)
	return w.Worker.LoadRef(ctx, id, hidden)
}

func (w *hookedWorker) ResolveOp(v solver.Vertex, bridge frontend.FrontendLLBBridge, sessions *session.Manager, proxy worker.ProxyOpt) (solver.Op, error) {
	w.stepSessions.Store(new(compat.SessionsOf(bridge)))
	if len(v.Inputs()) > 0 {
		w.lastResults.Store(new(compat.ResultsOf(bridge)))
	}
	op, err := w.Worker.ResolveOp(v, bridge, sessions, proxy)
	if err == nil && compat.CanWrapOp(v) {
		w.wrappedOps.Add(1)
		return wrappedOp{op, w, v, len(v.Inputs()) == 0}, nil
	}
	return op, err
}

// wrappedOp adds an option to the lowest step's cache key, and makes the other steps look for it.
type wrappedOp struct {
	solver.Op
	worker   *hookedWorker
	vertex   solver.Vertex
	isLowest bool
}

func (o wrappedOp) CacheMap(ctx context.Context, job solver.JobContext, index int) (*solver.CacheMap, bool, error) {
	keys, done, err := o.Op.CacheMap(ctx, job, index)
	if alone, _ := compat.KeysOf(ctx, o.vertex); err == nil && alone.Digest == keys.Digest {
		o.worker.sameKeys.Add(1)
	}
	// The step has not started, so this entry is the first message in its progress.
	compat.BeginEntry(ctx, "an entry of ours").End()
	if err == nil && o.isLowest {
		keys.Opts = solver.CacheOpts{solveMark{}: true}
	}
	return keys, done, err
}

func (o wrappedOp) Exec(ctx context.Context, job solver.JobContext, inputs []solver.Result) ([]solver.Result, error) {
	if !o.isLowest && len(solver.CacheOptGetterOf(ctx)(true, solveMark{})) == 1 {
		o.worker.sawOptionBelow.Add(1)
	}
	if compat.StepOf(ctx) == o.vertex.Digest() {
		o.worker.foundSteps.Add(1)
	}
	return o.Op.Exec(ctx, job, inputs)
}

type markedExporter struct {
	remotecache.Exporter
	count *atomic.Int32
}

func (e markedExporter) Finalize(ctx context.Context) (map[string]string, error) {
	countIfMarked(ctx, e.count)
	return e.Exporter.Finalize(ctx)
}

// solve builds two file operations through BuildKit's controller, and exports a cache and the files with their provenance.
func solve(t *testing.T) (w *hookedWorker, output string) {
	l, sessions, workers := newLab(t, "overlayfs", 0), must(session.NewManager())(t), &worker.Controller{}
	w = &hookedWorker{Worker: l.worker}
	require.NoError(t, workers.Add(w))
	keys := must(bboltcachestorage.NewStore(filepath.Join(l.root, "cache.db")))(t)
	controller := must(control.NewController(control.Opt{
		SessionManager: sessions, WorkerController: workers, LeaseManager: w.LeaseManager(), ContentStore: w.ContentStore(), GarbageCollect: w.GarbageCollect,
		CacheStore: keys, CacheManager: solver.NewCacheManager(t.Context(), "local", keys, worker.NewCacheResultStorage(workers)),
		HistoryDB: must(boltutil.SafeOpen(filepath.Join(l.root, "history.db"), 0o600, &bolt.Options{}))(t),
		ResolveCacheExporterFuncs: map[string]remotecache.ResolveCacheExporterFunc{
			"local": func(ctx context.Context, group session.Group, attrs map[string]string) (remotecache.Exporter, error) {
				stock, err := local.ResolveCacheExporterFunc(sessions)(ctx, group, attrs)
				return markedExporter{stock, &w.markedExports}, err
			},
		},
	}))(t)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return handler(context.WithValue(ctx, solveMark{}, true), request)
	}))
	controller.Register(server)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	builder := must(client.New(t.Context(), "tcp://"+listener.Addr().String()))(t)
	defer builder.Close()
	steps := llb.Scratch().File(llb.Mkfile("first", 0o644, nil)).File(llb.Mkfile("second", 0o644, nil))
	output = t.TempDir()
	updates := make(chan *client.SolveStatus, 1000)
	must(builder.Solve(t.Context(), must(steps.Marshal(t.Context()))(t), client.SolveOpt{
		FrontendAttrs: map[string]string{"attest:provenance": "mode=max"},
		Exports:       []client.ExportEntry{{Type: client.ExporterLocal, OutputDir: output}},
		CacheExports:  []client.CacheOptionsEntry{{Type: "local", Attrs: map[string]string{"dest": t.TempDir(), "mode": "max"}}},
	}, updates))(t)
	w.completed = map[digest.Digest]string{}
	for update := range updates {
		for _, v := range update.Vertexes {
			if v.Completed != nil && v.Error == "" {
				w.completed[v.Digest] = v.Name
			}
		}
	}
	return w, output
}

func TestAssumeExportsGetTheSolvesContext(t *testing.T) {
	w, _ := solve(t)
	require.Positive(t, w.markedExports.Load())
	require.Positive(t, w.markedLoads.Load())
}

// exportedRecords counts the records that BuildKit has found by following links back, and the others.
type exportedRecords struct {
	*v1.CacheChains
	backlinks, others int
}

func (e *exportedRecords) Add(key digest.Digest, deps [][]solver.CacheLink, results []solver.CacheExportResult) (solver.CacheExporterRecord, bool, error) {
	if results == nil {
		e.backlinks++
	} else {
		e.others++
	}
	return e.CacheChains.Add(key, deps, results)
}

func TestAssumeAFinishedStepsKeyOutlivesItsBuild(t *testing.T) {
	w, _ := solve(t)
	last := (*w.lastResults.Load())()
	require.Len(t, last, 1)
	target := &exportedRecords{CacheChains: v1.NewCacheChains()}
	must(last[0].Exporter.ExportTo(t.Context(), target, solver.CacheExportOpt{Mode: solver.CacheExportModeRemoteOnly}))(t)
	require.Equal(t, 2, target.others, "one for each step, although the first has no result")
	require.Positive(t, target.backlinks)
}

func TestAssumeACacheExportAsksTheWorkerForBlobs(t *testing.T) {
	w, _ := solve(t)
	require.Positive(t, w.askedForBlobs.Load())
}

func TestAssumeAFileOpCanBeWrapped(t *testing.T) {
	w, output := solve(t)
	require.EqualValues(t, 2, w.wrappedOps.Load())
	require.FileExists(t, filepath.Join(output, "second"))
	require.Contains(t, string(must(os.ReadFile(filepath.Join(output, "provenance.json")))(t)), `"/second"`)
}

func TestAssumeACacheKeysOptionsReachTheStepsAboveIt(t *testing.T) {
	w, _ := solve(t)
	require.EqualValues(t, 1, w.sawOptionBelow.Load())
}

func TestAssumeAStepsKeyFollowsFromItsDefinition(t *testing.T) {
	w, _ := solve(t)
	require.EqualValues(t, 2, w.sameKeys.Load())
}

func TestAssumeAStepsProgressCanCarryAnEntryOfItsOwn(t *testing.T) {
	w, _ := solve(t)
	require.Len(t, slices.DeleteFunc(slices.Collect(maps.Values(w.completed)), func(name string) bool { return name != "an entry of ours" }), 2)
	require.EqualValues(t, 2, w.foundSteps.Load())
}
