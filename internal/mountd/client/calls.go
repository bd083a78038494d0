package client

import (
	"context"
	"encoding/gob"
	"errors"
	"io"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// ask makes a call that has a response.
func ask[Request, Response any](
	ctx context.Context, c *Client, call func(context.Context, protocol.Peer, Request) (Response, error), request Request,
) (response Response, err error) {
	p, err := c.probedProcess(ctx)
	if err != nil {
		return response, err
	}
	return call(ctx, p.Peer, request)
}

// do makes a call that has no response.
func do[Request any](ctx context.Context, c *Client, action protocol.Action[Request], request Request) error {
	p, err := c.probedProcess(ctx)
	if err != nil {
		return err
	}
	return action.Call(ctx, p.Peer, request)
}

// CheckIndex reads a lazy layer's whole blob and checks that the index matches the tar. The blob must already have
// been verified. On a mismatch, the fault is [layer.Disproved], and the index is never used again. The layer's chunks
// stay in the chunk cache, because later layers may share them.
func (c *Client) CheckIndex(ctx context.Context, l layer.Layer) error {
	err := do(ctx, c, protocol.CheckIndex, l)
	if layer.FaultOf(err) == layer.Disproved {
		return errors.Join(err, c.disproved.Add(l))
	}
	return err
}

// FetchRemaining fetches a lazy layer's missing chunks at a limited rate, if the chunk cache can hold them.
func (c *Client) FetchRemaining(ctx context.Context, l layer.Layer) error {
	return do(ctx, c, protocol.FetchRemaining, l)
}

// Reopen opens a lazy layer that the server may have closed, so that [Client.HeldParts] finds its chunks.
func (c *Client) Reopen(ctx context.Context, l layer.Layer) error {
	return do(ctx, c, protocol.Reopen, l)
}

// HeldParts lists the parts of an open layer's blob that are in the chunk cache. If the server fails or is slow, the
// list is empty, and those parts are downloaded again.
func (c *Client) HeldParts(ctx context.Context, l layer.Layer) []layer.Part {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	parts, _ := ask(ctx, c, protocol.HeldParts.Call, l)
	return parts
}

// ReadHeld returns one of the parts that [Client.HeldParts] listed.
func (c *Client) ReadHeld(ctx context.Context, l layer.Layer, part layer.Part) (io.ReadCloser, error) {
	return ask(ctx, c, protocol.ReadHeld.Call, protocol.HeldRequest{Layer: l, Part: part})
}

// Anticipate starts fetching layers whose files a build is about to need. It downloads the layers without an index,
// unless ctx is cancelled first, and prefetches the access profiles of the others. It returns when the downloads have
// ended.
func (c *Client) Anticipate(ctx context.Context, layers []layer.Layer) error {
	return do(ctx, c, protocol.Anticipate, layers)
}

// DropAllBut closes every layer except those with the given blobs, and removes the closed layers' chunks. A layer
// that is in use is closed once it becomes unused. DropAllBut does not wait for a slow server.
func (c *Client) DropAllBut(ctx context.Context, blobs []digest.Digest) error {
	return doBriefly(ctx, c, protocol.DropAllBut, blobs)
}

// Drop closes the given layers and removes their chunks, in the same way as DropAllBut.
func (c *Client) Drop(ctx context.Context, layers []layer.Layer) error {
	return doBriefly(ctx, c, protocol.Drop, layers)
}

func doBriefly[Request any](ctx context.Context, c *Client, action protocol.Action[Request], request Request) error {
	p, err := c.process()
	if err != nil {
		return err
	}
	return p.waitBriefly(ctx, func(ctx context.Context) error { return action.Call(ctx, p.Peer, request) })
}

// Prefetch starts fetching the chunks in a chain's access profiles, and the given paths of the chain's merged view.
func (c *Client) Prefetch(ctx context.Context, chain layer.Chain, paths []string) (fetch.Moment, error) {
	return ask(ctx, c, protocol.Prefetch.Call, protocol.PrefetchRequest{Chain: chain, Paths: paths})
}

// ReadsSince calls fetch.ReadsSince for a chain's lazy layers. start is zero, or a moment that Prefetch returned.
func (c *Client) ReadsSince(ctx context.Context, chain layer.Chain, start fetch.Moment) (map[digest.Digest][]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // an export also works without this data
	defer cancel()
	return ask(ctx, c, protocol.ReadsSince.Call, protocol.ReadsRequest{Chain: chain, Start: start})
}

// FetchFiles starts fetching the selected files.
func (c *Client) FetchFiles(ctx context.Context, request protocol.FilesRequest) error {
	return do(ctx, c, protocol.FetchFiles, request)
}

// WriteFiles has the server copy a directory's files to the request's destination.
func (c *Client) WriteFiles(ctx context.Context, request protocol.WriteRequest) error {
	return do(ctx, c, protocol.WriteFiles, request)
}

// ListFiles calls visit for each file. If the request has neither digests nor patterns, each directory comes directly
// before everything below it.
func (c *Client) ListFiles(ctx context.Context, request protocol.FilesRequest, visit func(protocol.ListedFile)) error {
	body, err := ask(ctx, c, protocol.ListFiles.Call, request)
	if err != nil {
		return err
	}
	defer body.Close()
	for decoder := gob.NewDecoder(body); ; {
		var file protocol.ListedFile
		if err := decoder.Decode(&file); err == io.EOF { //nolint:errorlint // only a bare io.EOF is a clean end
			return nil
		} else if err != nil {
			return err
		}
		visit(file)
	}
}

// collectWaits moves the wait times that the server has measured into the layer table. It never starts a server.
func (c *Client) collectWaits(ctx context.Context) {
	p := c.latest()
	if p.hasEnded() || p.overdue.Load() > 0 {
		return
	}
	_ = p.waitBriefly(ctx, func(ctx context.Context) error { // on failure, the report lacks the latest waits
		waits, err := protocol.Waits.Call(ctx, p.Peer, struct{}{})
		for blob, wait := range waits {
			c.table.Waited(blob, wait)
		}
		select {
		case <-p.probed: // so that the first report already says whether layers can be lazy
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
}
