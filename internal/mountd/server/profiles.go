package server

import (
	"bytes"
	"context"
	"encoding/gob"
	"io"
	"slices"

	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

func (srv *server) anticipate(ctx context.Context, described []layer.Layer) (protocol.Nothing, error) {
	layers := make([]*openLayer, len(described))
	for i := range described {
		layers[i] = srv.layers.layer(ctx, described[i])
	}
	srv.replay(ctx, layers, described)
	for _, l := range layers {
		_ = l.wait(ctx) // a later mount of the layer reports the failure
	}
	return protocol.Nothing{}, nil
}

// replay prefetches each layer's profile, unless that was done before.
func (srv *server) replay(ctx context.Context, layers []*openLayer, described []layer.Layer) {
	var readers []*fetch.Reader
	var profiles []fetch.Profile
	var blobs []digest.Digest
	for i, l := range layers {
		if profile := described[i].Profile; profile != "" && l != nil && l.key.IsLazy() && l.wait(ctx) == nil {
			srv.layers.mu.Lock()
			if l.replayed != profile {
				l.replayed = profile
				readers, profiles, blobs = append(readers, l.Chunks().Reader), append(profiles, profile), append(blobs, l.key.Blob)
			}
			srv.layers.mu.Unlock()
		}
	}
	for i, err := range fetch.Replay(readers, profiles) {
		if err != nil {
			logrus.Warnf("the access profile of layer %s is ignored: %v", blobs[i], err)
		}
	}
}

// mounted returns the readers of those lazy layers whose files a build has needed.
func (srv *server) mounted(described []layer.Layer) (readers []*fetch.Reader, blobs []digest.Digest) {
	for _, l := range described {
		if opened := srv.layers.find(l); opened != nil && opened.key.IsLazy() && opened.used.Load() {
			readers, blobs = append(readers, opened.Chunks().Reader), append(blobs, l.Blob)
		}
	}
	return readers, blobs
}

func (srv *server) profiles(_ context.Context, described []layer.Layer) (map[digest.Digest]fetch.Profile, error) {
	readers, blobs := srv.mounted(described)
	profiles := map[digest.Digest]fetch.Profile{}
	for i, profile := range fetch.Record(readers) {
		profiles[blobs[i]] = profile
	}
	return profiles, nil
}

func (srv *server) readsSince(_ context.Context, request protocol.ReadsRequest) (map[digest.Digest][]byte, error) {
	readers, blobs := srv.mounted(request.Chain)
	reads := map[digest.Digest][]byte{}
	for i, seen := range fetch.ReadsSince(readers, request.Start) {
		reads[blobs[i]] = seen
	}
	return reads, nil
}

func (srv *server) expected(ctx context.Context, chain layer.Chain) (io.ReadCloser, error) {
	var trees []*fs.Tree
	for _, s := range srv.layers.chain(ctx, chain) {
		if err := s.wait(ctx); err != nil {
			return nil, err
		}
		trees = append(trees, s.tree)
	}
	return encodeExpected(trees...)
}

func encodeExpected(trees ...*fs.Tree) (io.ReadCloser, error) {
	var encoded bytes.Buffer
	encoder := gob.NewEncoder(&encoded) // JSON would mangle names that are not UTF-8
	for _, file := range fs.ExpectedFiles(trees) {
		if err := encoder.Encode(file); err != nil {
			return nil, err
		}
	}
	return io.NopCloser(&encoded), nil
}

func (srv *server) isWarmer(thread uint32) bool {
	warmers := srv.warmers.Load()
	return thread != 0 && warmers != nil && slices.Contains(warmers[:], thread)
}
