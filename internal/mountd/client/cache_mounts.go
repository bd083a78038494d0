package client

import (
	"context"
	"encoding/gob"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// MountCache makes sure that a lazy cache mount is served. Calls for one directory must not overlap.
func (c *Client) MountCache(ctx context.Context, request protocol.CacheMountRequest) (Instance, error) {
	p, err := c.probedProcess(ctx)
	if err != nil || p.unmounted([]string{request.Dir}) == nil {
		return Instance{p}, err
	}
	// Do all network requests first, because the mount call cannot be cancelled.
	opened, err := protocol.Open.Call(ctx, p.Peer, protocol.OpenRequest{Loose: request.Stored.Layers()})
	if err != nil {
		return Instance{}, err
	} else if opened.Declined != nil {
		return Instance{}, opened.Declined
	}
	if err := protocol.MountCache.Call(context.WithoutCancel(ctx), p.Peer, request); err != nil {
		return Instance{}, err
	}
	p.mounted.Store(request.Dir, struct{}{})
	return Instance{p}, nil
}

// OpenChunks returns the chunks of a pack that the server has open, or nil.
func (c *Client) OpenChunks(ctx context.Context, pack layer.Layer) (chunks []index.Chunk) {
	encoded, err := ask(ctx, c, protocol.OpenChunks.Call, pack)
	if err != nil {
		return nil
	}
	defer encoded.Close()
	decoder, count := gob.NewDecoder(encoded), 0
	if decoder.Decode(&count) != nil {
		return nil
	}
	for chunks = make([]index.Chunk, 0, count); len(chunks) < count; {
		var batch []index.Chunk
		if decoder.Decode(&batch) != nil {
			return nil
		}
		chunks = append(chunks, batch...)
	}
	return chunks
}

// Checkpoint writes the listing of the cache mount at dir to its files. No step may be using the mount.
func (i Instance) Checkpoint(ctx context.Context, dir string) error {
	return protocol.Checkpoint.Call(ctx, i.process.Peer, dir)
}

// Snapshot returns the listing of the cache mount at dir.
func (i Instance) Snapshot(ctx context.Context, dir string) (protocol.CacheMountSnapshot, error) {
	return protocol.Snapshot.Call(ctx, i.process.Peer, dir)
}
