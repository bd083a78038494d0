package client

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/gob"
	"errors"
	"io"
	"iter"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// ask calls the server.
func ask[Request, Response any](ctx context.Context, c *Client, m protocol.Method[Request, Response], request Request) (response Response, err error) {
	p, err := c.provenProcess(ctx)
	if err != nil {
		return response, err
	}
	return m.Call(ctx, p.Peer, request)
}

// download is like ask, for a method whose response is a stream of bytes.
func download[Request any](ctx context.Context, c *Client, d protocol.Download[Request], request Request) (io.ReadCloser, error) {
	p, err := c.provenProcess(ctx)
	if err != nil {
		return nil, err
	}
	return d.Call(ctx, p.Peer, request)
}

// CheckIndex reads a lazy layer's whole blob and checks that the index matches the tar. The blob must already have
// been verified. On a mismatch, the fault is [layer.Disproved], and the index is never used again. The layer's chunks
// stay in the chunk cache, because later layers may share them.
func (c *Client) CheckIndex(ctx context.Context, l layer.Layer) error {
	_, err := ask(ctx, c, protocol.CheckIndex, l)
	if layer.FaultOf(err) == layer.Disproved {
		return errors.Join(err, c.disproved.Add(l))
	}
	return err
}

// FetchRemaining fetches a lazy layer's missing chunks at a limited rate, if the chunk cache can hold them.
func (c *Client) FetchRemaining(ctx context.Context, l layer.Layer) error {
	_, err := ask(ctx, c, protocol.FetchRemaining, l)
	return err
}

// RebuildBlob recreates a lazy layer's blob by compressing its chunks again. It fails unless most of the chunks were
// already fetched for other layers. It opens the layer in either case.
func (c *Client) RebuildBlob(ctx context.Context, l layer.Layer) (io.ReadCloser, error) {
	return download(ctx, c, protocol.RebuildBlob, l)
}

// HeldParts lists the parts of an open layer's blob that are in the chunk cache. If the server fails or is slow, the
// list is empty, and those parts are downloaded again.
func (c *Client) HeldParts(ctx context.Context, l layer.Layer) []layer.Part {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	parts, _ := ask(ctx, c, protocol.HeldParts, l)
	return parts
}

// ReadHeld returns one of the parts that [Client.HeldParts] listed.
func (c *Client) ReadHeld(ctx context.Context, l layer.Layer, part layer.Part) (io.ReadCloser, error) {
	return download(ctx, c, protocol.ReadHeld, protocol.HeldRequest{Layer: l, Part: part})
}

// Anticipate starts fetching layers whose files a build is about to need. It downloads the layers without an index,
// unless ctx is cancelled first, and prefetches the access profiles of the others. It returns when the downloads have
// ended.
func (c *Client) Anticipate(ctx context.Context, layers []layer.Layer) error {
	_, err := ask(ctx, c, protocol.Anticipate, layers)
	return err
}

// ExpectedFiles yields the files that a chain's profiles list, until ctx ends. It
// yields nothing if the server fails.
func (c *Client) ExpectedFiles(ctx context.Context, chain layer.Chain) iter.Seq[fs.Expected] {
	return expected(ctx, c, protocol.ExpectedFiles, chain)
}

// ExpectedInStored is like ExpectedFiles, for the cache mount that MountStored has mounted at dir.
func (c *Client) ExpectedInStored(ctx context.Context, dir string) iter.Seq[fs.Expected] {
	return expected(ctx, c, protocol.ExpectedInStored, dir)
}

func expected[Request any](ctx context.Context, c *Client, d protocol.Download[Request], request Request) iter.Seq[fs.Expected] {
	return func(yield func(fs.Expected) bool) {
		encoded, err := download(ctx, c, d, request)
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

// DropAllBut closes every layer except those with the given blobs, and removes the closed layers' chunks. A layer
// that is in use is closed once it becomes unused. DropAllBut does not wait for a slow server.
func (c *Client) DropAllBut(ctx context.Context, blobs []digest.Digest) error {
	return tell(ctx, c, protocol.DropAllBut, blobs)
}

// Drop closes the given layers and removes their chunks, in the same way as DropAllBut.
func (c *Client) Drop(ctx context.Context, layers []layer.Layer) error {
	return tell(ctx, c, protocol.Drop, layers)
}

func tell[Request any](ctx context.Context, c *Client, m protocol.Method[Request, protocol.Nothing], request Request) error {
	p, err := c.process()
	if err != nil {
		return err
	}
	return p.waitBriefly(ctx, func(ctx context.Context) error {
		_, err := m.Call(ctx, p.Peer, request)
		return err
	})
}

// Prefetch starts fetching the chunks in a chain's access profiles, and the given paths of the chain's merged view.
func (c *Client) Prefetch(ctx context.Context, chain layer.Chain, paths []string) (fetch.Moment, error) {
	return ask(ctx, c, protocol.Prefetch, protocol.PrefetchRequest{Chain: chain, Paths: paths})
}

// ReadsSince calls fetch.ReadsSince for a chain's lazy layers. start is zero, or a moment that Prefetch returned.
func (c *Client) ReadsSince(ctx context.Context, chain layer.Chain, start fetch.Moment) (map[digest.Digest][]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // an export also works without this data
	defer cancel()
	return ask(ctx, c, protocol.ReadsSince, protocol.ReadsRequest{Chain: chain, Start: start})
}

// FetchFiles starts fetching the selected files.
func (c *Client) FetchFiles(ctx context.Context, request protocol.FilesRequest) error {
	_, err := ask(ctx, c, protocol.FetchFiles, request)
	return err
}

// WriteFiles has the server copy a directory's files to the request's destination.
func (c *Client) WriteFiles(ctx context.Context, request protocol.WriteRequest) error {
	_, err := ask(ctx, c, protocol.WriteFiles, request)
	return err
}

// ListFiles calls visit for each file. visit must read all of the file's content. If the request has neither contents
// nor patterns, each directory comes directly before everything below it.
func (c *Client) ListFiles(ctx context.Context, request protocol.FilesRequest, visit func(_ protocol.ListedFile, content io.Reader) error) error {
	body, err := download(ctx, c, protocol.ListFiles, request)
	if err != nil {
		return err
	}
	defer body.Close()
	for listing := bufio.NewReaderSize(body, 128<<10); ; {
		var file protocol.ListedFile
		if err := file.ReadRecord(listing); err == io.EOF { //nolint:errorlint // only a bare io.EOF is a clean end
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(file, io.LimitReader(listing, file.Size)); err != nil {
			return err
		}
	}
}

// StoredFrames returns the frame that the chunk cache holds for each digest, without verifying it. It returns fewer
// frames if the server fails or is slow.
func (c *Client) StoredFrames(ctx context.Context, sums [][sha256.Size]byte) (frames [][]byte) {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	if p.hasEnded() || p.overdue.Load() > 0 {
		return nil
	}
	var request [][]byte
	for i := range sums {
		request = append(request, sums[i][:])
	}
	received := make(chan [][]byte, 1)
	_ = p.waitBriefly(ctx, func(ctx context.Context) error {
		body, err := protocol.StoredFrames.Call(ctx, p.Peer, request)
		if err != nil {
			return err
		}
		defer body.Close()
		all := make([][]byte, len(sums))
		for i := 0; i < len(all) && err == nil; i++ {
			var length uint32
			if err = binary.Read(body, binary.LittleEndian, &length); err == nil {
				all[i] = make([]byte, length)
				_, err = io.ReadFull(body, all[i])
			}
		}
		received <- all
		return err
	})
	select {
	case frames = <-received:
	default:
	}
	return frames
}

// collectWaits moves the wait times that the server has measured into the layer table. It never starts a server.
func (c *Client) collectWaits(ctx context.Context) {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	if p.hasEnded() || p.overdue.Load() > 0 {
		return
	}
	_ = p.waitBriefly(ctx, func(ctx context.Context) error { // on failure, the report lacks the latest waits
		waits, err := protocol.Waits.Call(ctx, p.Peer, protocol.Nothing{})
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
