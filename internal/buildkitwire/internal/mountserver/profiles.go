package mountserver

import (
	"bytes"
	"context"
	"encoding/gob"
	"io"
	"iter"

	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
)

// Anticipate starts on layers whose files a build is about to need: it downloads
// those without an index, for as long as ctx lives, and prefetches the profiles
// of the others. It returns when the downloads have ended.
func (c *Client) Anticipate(ctx context.Context, layers []Layer) error {
	_, err := ask(ctx, c, methodAnticipate, layers)
	return err
}

func (c *child) anticipate(ctx context.Context, described []Layer) (nothing, error) {
	layers := make([]*openLayer, len(described))
	for i := range described {
		layers[i] = c.shelf.layer(ctx, described[i])
	}
	c.replay(ctx, layers, described)
	for _, l := range layers {
		_ = l.wait(ctx) // whoever mounts it reports the failure
	}
	return nothing{}, nil
}

// replay prefetches each layer's profile, unless that was done before.
func (c *child) replay(ctx context.Context, layers []*openLayer, described []Layer) {
	var readers []*fetch.Reader
	var profiles []fetch.Profile
	var blobs []digest.Digest
	for i, l := range layers {
		if profile := described[i].Profile; profile != "" && l != nil && l.key.IsLazy() && l.wait(ctx) == nil {
			c.shelf.mu.Lock()
			if l.replayed != profile {
				l.replayed = profile
				readers, profiles, blobs = append(readers, l.Chunks().Reader), append(profiles, profile), append(blobs, l.key.Blob)
			}
			c.shelf.mu.Unlock()
		}
	}
	for i, err := range fetch.Replay(readers, profiles) {
		if err != nil {
			logrus.Warnf("the access profile of layer %s is ignored: %v", blobs[i], err)
		}
	}
}

// Profiles returns what has been read of those lazy layers that were mounted.
func (c *Client) Profiles(ctx context.Context, layers []Layer) (map[digest.Digest]fetch.Profile, error) {
	return ask(ctx, c, methodProfiles, layers)
}

func (c *child) profiles(_ context.Context, described []Layer) (map[digest.Digest]fetch.Profile, error) {
	var readers []*fetch.Reader
	var blobs []digest.Digest
	for _, layer := range described {
		if l := c.shelf.find(layer); l != nil && l.key.IsLazy() && l.used.Load() {
			readers, blobs = append(readers, l.Chunks().Reader), append(blobs, layer.Blob)
		}
	}
	profiles := map[digest.Digest]fetch.Profile{}
	for i, profile := range fetch.Record(readers) {
		profiles[blobs[i]] = profile
	}
	return profiles, nil
}

// Expected yields the files that a chain's profiles list, until ctx ends. It
// yields nothing if the child fails.
func (c *Client) Expected(ctx context.Context, chain Chain) iter.Seq[fs.Expected] {
	return func(yield func(fs.Expected) bool) {
		encoded, err := downloadExpected.call(ctx, c, chain)
		if err != nil {
			return
		}
		defer encoded.Close()
		for decoder := gob.NewDecoder(encoded); ctx.Err() == nil; {
			var file fs.Expected
			if decoder.Decode(&file) != nil || !yield(file) {
				return
			}
		}
	}
}

func (c *child) expected(ctx context.Context, chain Chain) (io.ReadCloser, error) {
	var trees []*fs.Tree
	for _, s := range c.shelf.chain(ctx, chain) {
		if err := s.wait(ctx); err != nil {
			return nil, err
		}
		trees = append(trees, s.tree)
	}
	var encoded bytes.Buffer
	encoder := gob.NewEncoder(&encoded) // JSON would mangle names that are not UTF-8
	for _, file := range fs.ExpectedFiles(trees) {
		if err := encoder.Encode(file); err != nil {
			return nil, err
		}
	}
	return io.NopCloser(&encoded), nil
}

func (c *child) isWarmer(thread uint32) bool { return thread != 0 && thread == c.warmer.Load() }
