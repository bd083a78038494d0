package exporter

// Blobs are uploaded while the build's later steps run. This only saves time: the export sends whatever is still missing.

import (
	"context"
	"io"
	"time"

	v1 "github.com/moby/buildkit/cache/remotecache/v1"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
)

const (
	// A smaller blob is uploaded once it is complete, after a check that the store lacks it.
	minStreamedSize = 2 << 20
	parallelStreams = 2
)

// SendEarly implements compress.Sender.
func (u *uploader) SendEarly(ctx context.Context, blob *compress.Blob) {
	if build := builds.Exporting(ctx); !u.isOnItsWay(build, blob) {
		build.Go(func(context.Context) { u.sendGrowing(ctx, blob) })
	}
}

func (u *uploader) sendGrowing(ctx context.Context, blob *compress.Blob) {
	if streamer, ok := u.target.Store.(backend.Streamer); ok {
		u.stream(ctx, streamer, blob)
	}
	desc, data, err := blob.AwaitWhole(ctx)
	if err != nil {
		return // the export reports it
	}
	err = u.send(ctx, ctx, v1.DescriptorProviderPair{Descriptor: desc, Provider: madeBlob{data}}, true)
	if err != nil && ctx.Err() == nil {
		bklog.G(ctx).Infof("a layer is left for the export to send: %v", err)
	}
}

// stream uploads a large blob while it is being compressed. After one failure, the export streams no more blobs.
func (u *uploader) stream(ctx context.Context, streamer backend.Streamer, blob *compress.Blob) {
	if size, _ := blob.Await(ctx, minStreamedSize); size <= minStreamedSize || u.streamSlots.Acquire(ctx, 1) != nil {
		return
	}
	defer u.streamSlots.Release(1)
	ctx, end := context.WithCancel(ctx)
	defer end()
	// List the stream first. If the blob is still incomplete after that, the export cannot have begun to send it.
	u.streams.Store(blob, ctx.Done())
	if _, isWhole := blob.Descriptor(); isWhole || u.streamsBreak.Load() {
		return
	}
	digestOf := func() digest.Digest {
		desc, _ := blob.Descriptor()
		return desc.Digest
	}
	found := func() {
		u.stateOf(digestOf()).found.Store(new(time.Now()))
		end()
	}
	// A step often produces a layer that the store already has, which shows as soon as the digest is known.
	build := builds.Exporting(ctx)
	build.Go(func(context.Context) {
		if desc, _, err := blob.AwaitWhole(ctx); err == nil {
			if isThere, _ := u.target.Has(ctx, desc); isThere {
				found()
			}
		}
	})
	err := streamer.Stream(ctx, func(ctx context.Context) io.Reader { return build.CountedBody(blob.Reader(ctx)) }, digestOf)
	if err == nil {
		found()
	} else if ctx.Err() == nil {
		u.streamsBreak.Store(true)
		bklog.G(ctx).Infof("a layer is sent only once it is complete: %v", err)
	}
}
