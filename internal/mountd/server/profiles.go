package server

import (
	"bufio"
	"context"
	"encoding/gob"
	"io"

	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/profiles"
)

func (srv *server) prefetch(ctx context.Context, request protocol.PrefetchRequest) (fetch.Moment, error) {
	stacks := srv.layers.chain(ctx, request.Chain)
	layers := make([]*openLayer, len(stacks))
	for i, s := range stacks {
		layers[i] = s.layer
	}
	srv.replay(ctx, layers, request.Chain)
	top := stacks[len(stacks)-1]
	err := top.wait(ctx)
	if err == nil {
		top.tree.Prefetch(request.Paths)
	}
	return srv.layers.cache.Now(), err
}

func (srv *server) anticipate(ctx context.Context, described []layer.Layer) error {
	layers := make([]*openLayer, len(described))
	for i := range described {
		layers[i] = srv.layers.layer(ctx, described[i])
	}
	srv.replay(ctx, layers, described)
	for _, l := range layers {
		_ = l.wait(ctx) // a later mount of the layer reports the failure
	}
	return nil
}

// replay prefetches each layer's profile, unless that was done before.
func (srv *server) replay(ctx context.Context, layers []*openLayer, described []layer.Layer) {
	var plans []fetch.Plan
	for i, l := range layers {
		profile := described[i].Profile
		if profile == "" || l == nil || !l.key.IsLazy() || l.wait(ctx) != nil || l.replayed.Swap(profile) == profile {
			continue
		}
		if waveOf, err := profiles.Decode(profile, len(l.Chunks().Index.Chunks)); err != nil {
			logrus.Warnf("the access profile of layer %s is ignored: %v", l.key.Blob, err)
		} else {
			plan := fetch.Plan{Reader: l.Chunks().Reader, Waves: waveOf}
			if described[i].IsPack { // what builds read of a cache mount is spread thinly over its packs
				plan.MaxGap = 32 << 10
			}
			plans = append(plans, plan)
		}
	}
	fetch.Replay(plans)
}

func (srv *server) readsSince(_ context.Context, request protocol.ReadsRequest) (map[digest.Digest][]byte, error) {
	var readers []*fetch.Reader
	var blobs []digest.Digest
	for _, l := range request.Chain {
		if opened := srv.layers.findLazy(l); opened != nil && opened.used.Load() {
			readers, blobs = append(readers, opened.Chunks().Reader), append(blobs, l.Blob)
		}
	}
	reads := map[digest.Digest][]byte{}
	for i, seen := range fetch.ReadsSince(readers, request.Start) {
		reads[blobs[i]] = seen
	}
	return reads, nil
}

func (srv *server) expected(_ context.Context, dirs []string, w io.Writer) error {
	trees := make([]*fs.Tree, len(dirs))
	for i, dir := range dirs {
		trees[i], _ = srv.trees.Load(dir)
	}
	return writeExpected(w, fs.ExpectedFiles(trees))
}

func writeExpected(w io.Writer, files []fs.Expected) error {
	buffered := bufio.NewWriterSize(w, 128<<10)
	encoder := gob.NewEncoder(buffered) // JSON would mangle names that are not UTF-8
	for _, file := range files {
		if err := encoder.Encode(file); err != nil {
			return err
		}
	}
	return buffered.Flush()
}
