package compat_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	cacheconfig "github.com/moby/buildkit/cache/config"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/executor/oci"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/contentutil"
	stargzlabels "github.com/moby/buildkit/util/estargz"
	"github.com/moby/buildkit/util/network/netproviders"
	"github.com/moby/buildkit/util/resolver"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/moby/sys/userns"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestMain(m *testing.M) {
	logrus.SetLevel(logrus.ErrorLevel)
	harness.MainWithMounts(m.Run)
}

// lab is BuildKit's own OCI worker on overlayfs. It notes what BuildKit asks of the parts that we wrap.
type lab struct {
	*testing.T
	worker  *base.Worker
	options base.WorkerOpt
	root    string
	source  contentutil.Buffer
	// accepts is how many offers the snapshotter accepts.
	accepts int
	// supplied has the blobs that the differ returns for some records.
	supplied map[string]ocispec.Descriptor

	mu      sync.Mutex
	offers  []offer
	updates []compat.Hints
	writers []content.WriterOpts
	events  []string
}

type offer struct {
	key, name, parent string
	compat.Hints
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func newLab(t *testing.T, snapshotterName string, accepts int) *lab {
	l := &lab{T: t, root: t.TempDir(), source: contentutil.NewBuffer(), accepts: accepts}
	factory := runc.SnapshotterFactory{Name: snapshotterName, New: func(root string) (snapshots.Snapshotter, error) { return overlay.NewSnapshotter(root) }}
	l.options = must(runc.NewWorkerOpt(l.root, factory, userns.RunningInUserNS(), oci.ProcessSandbox, nil, nil, netproviders.Opt{Mode: "host"}, nil, "", "", false, nil, "", "", nil))(t)
	l.options.RegistryHosts = resolver.NewRegistryConfig(nil)
	l.options.Snapshotter = notingSnapshotter{l.options.Snapshotter, l}
	l.options.Applier = notingApplier{l.options.Applier, l}
	l.options.Differ = supplyingDiffer{l.options.Differ, l}
	l.options.ContentStore.Store = notingStore{l.options.ContentStore.Store, l}
	l.worker = must(base.NewWorker(t.Context(), l.options))(t)
	t.Cleanup(func() { _ = l.worker.Close() })
	return l
}

func (l *lab) note(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

type notingSnapshotter struct {
	bksnapshot.Snapshotter
	lab *lab
}

// Prepare accepts an offer by making an empty snapshot.
func (s notingSnapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) error {
	var info snapshots.Info
	for _, opt := range opts {
		_ = opt(&info)
	}
	name := info.Labels[snapshots.LabelSnapshotRef]
	if name == "" {
		return s.Snapshotter.Prepare(ctx, key, parent, opts...)
	}
	if s.lab.offers = append(s.lab.offers, offer{key, name, parent, compat.HintsIn(info.Labels)}); len(s.lab.offers) > s.lab.accepts {
		return errors.New("declined")
	}
	err := errors.Join(s.Snapshotter.Prepare(ctx, key, parent), s.Commit(ctx, name, key, snapshots.WithLabels(map[string]string{compat.RemoteLabel: "yes"})))
	return cmp.Or(err, error(errdefs.ErrAlreadyExists))
}

func (s notingSnapshotter) Update(_ context.Context, info snapshots.Info, _ ...string) (snapshots.Info, error) {
	s.lab.note(func() { s.lab.updates = append(s.lab.updates, compat.HintsIn(info.Labels)) })
	return info, nil
}

func (s notingSnapshotter) Stat(ctx context.Context, name string) (snapshots.Info, error) {
	s.lab.note(func() { s.lab.events = append(s.lab.events, "stat "+name) })
	return s.Snapshotter.Stat(ctx, name)
}

type notingApplier struct {
	diff.Applier
	lab *lab
}

func (a notingApplier) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (ocispec.Descriptor, error) {
	a.lab.note(func() { a.lab.events = append(a.lab.events, "apply "+desc.Digest.String()) })
	return a.Applier.Apply(ctx, desc, mounts, opts...)
}

type supplyingDiffer struct {
	diff.Comparer
	lab *lab
}

func (d supplyingDiffer) Compare(ctx context.Context, lower, upper []mount.Mount, opts ...diff.Opt) (ocispec.Descriptor, error) {
	var asked diff.Config
	for _, opt := range opts {
		_ = opt(&asked)
	}
	if desc, ok := d.lab.supplied[asked.Reference]; ok {
		return desc, nil
	}
	return d.Comparer.Compare(ctx, lower, upper, opts...)
}

type notingStore struct {
	content.Store
	lab *lab
}

func (s notingStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var settings content.WriterOpts
	for _, opt := range opts {
		_ = opt(&settings)
	}
	s.lab.note(func() {
		s.lab.writers, s.lab.events = append(s.lab.writers, settings), append(s.lab.events, "write "+settings.Desc.Digest.String())
	})
	return s.Store.Writer(ctx, opts...)
}

const (
	cacheRef = "registry.example/app:cache"
	fileSize = 1 << 20
)

// layers adds count gzip layers to the lab's source. Each has one file, which compresses to nearly nothing.
func (l *lab) layers(count int) (chain []ocispec.Descriptor) {
	for i := range count {
		archive := harness.Tar(harness.File(fmt.Sprint("file", i), 0o644, bytes.Repeat([]byte{1}, fileSize)))
		desc := l.put(l.source, ocispec.MediaTypeImageLayerGzip, harness.Gzip(archive))
		desc.Annotations = map[string]string{labels.LabelUncompressed: digest.FromBytes(archive).String()}
		chain = append(chain, desc)
	}
	return chain
}

func (l *lab) put(store content.Ingester, mediaType string, blob []byte) ocispec.Descriptor {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	require.NoError(l, content.WriteBlob(l.Context(), store, desc.Digest.String(), bytes.NewReader(blob), desc))
	return desc
}

// storeBlob stores a blob, as the daemon does for a streamed or fully downloaded layer.
func (l *lab) storeBlob(desc ocispec.Descriptor) {
	l.put(l.worker.ContentStore(), desc.MediaType, must(content.ReadBlob(l.Context(), l.source, desc))(l.T))
}

func diffIDOf(desc ocispec.Descriptor) digest.Digest {
	return digest.Digest(desc.Annotations[labels.LabelUncompressed])
}

type hintingProvider struct{ contentutil.Buffer }

var _ compat.HintingProvider = hintingProvider{}

func (hintingProvider) SnapshotLabels(chain []ocispec.Descriptor, i int) map[string]string {
	return stargzlabels.SnapshotLabels(cacheRef, chain, i)
}

// hit loads a chain as a cache hit does. The caller releases it.
func (l *lab) hit(chain []ocispec.Descriptor) cache.ImmutableRef {
	return must(l.worker.FromRemote(l.Context(), &solver.Remote{Descriptors: chain, Provider: hintingProvider{l.source}}))(l.T)
}

// used loads a chain as a hit, and then requests its files as a step of the given sessions would.
func (l *lab) used(chain []ocispec.Descriptor, sessions ...string) cache.ImmutableRef {
	ref := l.hit(chain)
	require.NoError(l, ref.Extract(l.Context(), session.NewGroup(sessions...)))
	return ref
}

func (l *lab) sizeOf(ref cache.ImmutableRef) int64 {
	usage := must(l.worker.DiskUsage(l.Context(), client.DiskUsageInfo{Filter: []string{"id==" + ref.ID()}}))(l.T)
	require.Len(l, usage, 1)
	return usage[0].Size
}

func (l *lab) isStored(blob digest.Digest) bool {
	require.NoError(l, l.worker.GarbageCollect(l.Context()))
	_, err := l.worker.ContentStore().Info(l.Context(), blob)
	return err == nil
}

func (l *lab) releaseAndPrune(ref cache.ImmutableRef) {
	require.NoError(l, ref.Release(l.Context()))
	require.NoError(l, l.worker.Prune(l.Context(), nil, client.PruneInfo{All: true}))
}

func as(kind compression.Type) cacheconfig.RefConfig {
	return cacheconfig.RefConfig{Compression: compression.New(kind)}
}
