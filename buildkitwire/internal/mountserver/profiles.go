package mountserver

import (
	"bytes"
	"context"
	"io"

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

// Expected returns the paths that a chain's profiles list, each ended by a NUL.
func (c *Client) Expected(ctx context.Context, chain Chain) (io.ReadCloser, error) {
	return downloadExpected.call(ctx, c, chain)
}

func (c *child) expected(_ context.Context, chain Chain) (io.ReadCloser, error) {
	var layers []*fs.Layer
	for _, described := range chain {
		if l := c.shelf.find(described); l != nil && l.key.IsLazy() {
			layers = append(layers, l.Layer)
		}
	}
	var paths bytes.Buffer
	for _, file := range fs.ExpectedFiles(layers) {
		paths.WriteString(file.Path + "\x00")
	}
	return io.NopCloser(&paths), nil
}
