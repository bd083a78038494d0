package compat_test

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/util/resolver"
	resolverconfig "github.com/moby/buildkit/util/resolver/config"
	"github.com/moby/buildkit/util/tracing/transform"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	resourcepb "go.opentelemetry.io/proto/otlp/resource/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// mountFunc is a step's mount.
type mountFunc func() (executor.MountableRef, error)

func (f mountFunc) Mount(context.Context, bool) (executor.MountableRef, error) { return f() }

func TestAssumeEachRunningStepHasABundleUnderTheWorker(t *testing.T) {
	l := newLab(t, compat.SnapshotterName, 0)
	dir := compat.WorkerDir(l.root, compat.SnapshotterName)
	require.Equal(t, l.options.Root, dir)
	empty := must(l.worker.CacheMgr.New(t.Context(), nil, nil))(t)
	root := mountFunc(func() (executor.MountableRef, error) { return empty.Mount(t.Context(), false, nil) })
	// The step ends at its second mount, just before it would run.
	second := mountFunc(func() (executor.MountableRef, error) {
		assert.DirExists(t, filepath.Join(compat.BundlesDir(dir), "container"))
		return nil, errors.ErrUnsupported
	})
	_, err := l.options.Executor.Run(t.Context(), "container", executor.Mount{Src: root}, []executor.Mount{{Src: second, Dest: "/second"}}, executor.ProcessInfo{}, nil)
	require.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestAssumeTheWorkerHasTwoDatabasesThatWeCanReach(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	var paths []string
	for _, update := range compat.Databases(l.options) {
		require.NoError(t, update(func(tx *bolt.Tx) error {
			paths = append(paths, tx.DB().Path())
			return nil
		}))
	}
	require.ElementsMatch(t, must(filepath.Glob(l.options.Root+"/*.db"))(t), paths)
}

func TestAssumeAWritableOverlayIsShownAsABindMountFromThePool(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	parent := l.used(l.layers(2))
	isPooled := func(ref cache.Mountable, readonly bool) bool {
		mounts, release, err := must(ref.Mount(t.Context(), readonly, nil))(t).Mount()
		require.NoError(t, err)
		defer func() { require.NoError(t, release()) }()
		return compat.IsPooled(mounts, l.options.MountPoolRoot)
	}
	require.True(t, isPooled(must(l.worker.CacheMgr.New(t.Context(), parent, nil))(t), false))
	require.False(t, isPooled(parent, true))
}

func TestAssumeARegistryClientsTransportCanBeFound(t *testing.T) {
	hosts := resolver.NewRegistryConfig(map[string]resolverconfig.RegistryConfig{
		"mirrored.test": {Mirrors: []string{"mirror.test"}}, "insecure.test": {Insecure: new(true), PlainHTTP: new(true)},
	})
	for _, domain := range []string{"plain.test", "mirrored.test", "insecure.test"} {
		found := must(hosts(domain))(t)
		require.NotEmpty(t, found)
		for _, host := range found {
			require.NotNil(t, compat.TransportOf(host.Client), domain)
		}
	}
}

func TestAssumeATraceAttributeWithoutAValuePanics(t *testing.T) {
	empty := func() []*commonpb.KeyValue { return []*commonpb.KeyValue{{Key: "key"}} }
	request := &collector.ExportTraceServiceRequest{ResourceSpans: []*tracepb.ResourceSpans{{
		Resource: &resourcepb.Resource{Attributes: empty()},
		ScopeSpans: []*tracepb.ScopeSpans{{Spans: []*tracepb.Span{{
			Attributes: empty(), Events: []*tracepb.Span_Event{{Attributes: empty()}}, Links: []*tracepb.Span_Link{{Attributes: empty()}},
		}}}},
	}}}
	span := transform.Spans(request.GetResourceSpans())[0]
	readers := []func(){func() { span.Attributes() }, func() { span.Events() }, func() { span.Links() }, func() { span.Resource() }}
	for _, read := range readers {
		require.Panics(t, read, "BuildKit has mended this: remove FillEmptyTraceAttributes")
	}
	compat.FillEmptyTraceAttributes(request)
	for _, read := range readers {
		require.NotPanics(t, read)
	}
}
