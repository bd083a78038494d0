package summary

import (
	"context"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/worker/base"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/completion"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
)

// Meter enters in the ledger what BuildKit itself downloads and extracts.
func Meter(options *base.WorkerOpt, account *ledger.Ledger) {
	options.ContentStore.Store = meteredStore{options.ContentStore.Store, account}
	options.Applier = meteredApplier{options.Applier, account}
}

type meteredStore struct {
	content.Store
	ledger *ledger.Ledger
}

// Writer tells a download by the name that containerd gives its writer.
func (s meteredStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var settings content.WriterOpts
	for _, opt := range opts {
		if err := opt(&settings); err != nil {
			return nil, err
		}
	}
	writer, err := s.Store.Writer(ctx, opts...)
	if err != nil || !strings.HasPrefix(settings.Ref, "layer-") || settings.Desc.Digest == "" {
		return writer, err
	}
	charge := func(cost ledger.Cost) { s.ledger.Charge(settings.Desc.Digest, cost) }
	charge(ledger.Cost{Requests: 1})
	return meteredWriter{writer, charge}, nil
}

type meteredWriter struct {
	content.Writer
	charge func(ledger.Cost)
}

func (w meteredWriter) Write(p []byte) (int, error) {
	w.charge(ledger.Cost{Bytes: int64(len(p))})
	return w.Writer.Write(p)
}

type meteredApplier struct {
	diff.Applier
	ledger *ledger.Ledger
}

func (a meteredApplier) Apply(ctx context.Context, desc ocispec.Descriptor, mounts []mount.Mount, opts ...diff.ApplyOpt) (ocispec.Descriptor, error) {
	if !completion.IsIdleWork(ctx) {
		a.ledger.Extracted(desc.Digest, desc.Size)
		defer func(start time.Time) { a.ledger.Waited(desc.Digest, time.Since(start)) }(time.Now())
	}
	return a.Applier.Apply(ctx, desc, mounts, opts...)
}
