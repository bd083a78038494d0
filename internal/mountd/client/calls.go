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

// download is ask, for a stream of bytes.
func download[Request any](ctx context.Context, c *Client, d protocol.Download[Request], request Request) (io.ReadCloser, error) {
	p, err := c.provenProcess(ctx)
	if err != nil {
		return nil, err
	}
	return d.Call(ctx, p.Peer, request)
}

// CheckIndex reads a lazy layer's whole blob, which must have been verified, and makes sure that
// its index agrees with its tar. If not, the fault is [layer.Disproved], and that index is never
// used again. The chunks are kept, for later layers that share them.
func (c *Client) CheckIndex(ctx context.Context, l layer.Layer) error {
	_, err := ask(ctx, c, protocol.CheckIndex, l)
	if layer.FaultOf(err) == layer.Disproved {
		return errors.Join(err, c.disproved.Add(l))
	}
	return err
}

// FetchRemaining slowly fetches the chunks that a lazy layer lacks, if the chunk cache can hold them.
func (c *Client) FetchRemaining(ctx context.Context, l layer.Layer) error {
	_, err := ask(ctx, c, protocol.FetchRemaining, l)
	return err
}

// RebuildBlob returns a lazy layer's blob, compressed again from its chunks. It refuses unless most of
// them have come with other layers. Either way it opens the layer.
func (c *Client) RebuildBlob(ctx context.Context, l layer.Layer) (io.ReadCloser, error) {
	return download(ctx, c, protocol.RebuildBlob, l)
}

// HeldParts lists what the chunk cache has of an open layer's blob. It returns
// nothing if the server fails or is slow: those parts are then fetched again.
func (c *Client) HeldParts(ctx context.Context, l layer.Layer) []layer.Part {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	parts, _ := ask(ctx, c, protocol.HeldParts, l)
	return parts
}

// ReadHeld returns one of those parts.
func (c *Client) ReadHeld(ctx context.Context, l layer.Layer, part layer.Part) (io.ReadCloser, error) {
	return download(ctx, c, protocol.ReadHeld, protocol.HeldRequest{Layer: l, Part: part})
}

// Anticipate starts on layers whose files a build is about to need: it downloads
// those without an index, for as long as ctx lives, and prefetches the profiles
// of the others. It returns when the downloads have ended.
func (c *Client) Anticipate(ctx context.Context, layers []layer.Layer) error {
	_, err := ask(ctx, c, protocol.Anticipate, layers)
	return err
}

// Profiles returns what has been read of those lazy layers that were mounted.
func (c *Client) Profiles(ctx context.Context, layers []layer.Layer) (map[digest.Digest]fetch.Profile, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // an export can do without them
	defer cancel()
	return ask(ctx, c, protocol.Profiles, layers)
}

// ExpectedFiles yields the files that a chain's profiles list, until ctx ends. It
// yields nothing if the server fails.
func (c *Client) ExpectedFiles(ctx context.Context, chain layer.Chain) iter.Seq[fs.Expected] {
	return expected(ctx, c, protocol.ExpectedFiles, chain)
}

// ExpectedInStored is ExpectedFiles for what MountStored has put at dir.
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

// DropAllBut closes all other layers and removes their chunks, each as soon as nothing uses it.
// It does not wait for a server that is slow to answer.
func (c *Client) DropAllBut(ctx context.Context, blobs []digest.Digest) error {
	return tell(ctx, c, protocol.DropAllBut, blobs)
}

// Drop is DropAllBut for just those layers.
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

// Prefetch starts fetching a chain's profiles, and files of its merged view.
func (c *Client) Prefetch(ctx context.Context, chain layer.Chain, paths []string) (fetch.Moment, error) {
	return ask(ctx, c, protocol.Prefetch, protocol.PrefetchRequest{Chain: chain, Paths: paths})
}

// ReadsSince is fetch.ReadsSince for a chain's lazy layers, and a moment that Prefetch has returned.
func (c *Client) ReadsSince(ctx context.Context, chain layer.Chain, start fetch.Moment) (map[digest.Digest][]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second) // an export can do without them
	defer cancel()
	return ask(ctx, c, protocol.ReadsSince, protocol.ReadsRequest{Chain: chain, Start: start})
}

// FetchFiles starts fetching the selected files.
func (c *Client) FetchFiles(ctx context.Context, request protocol.FilesRequest) error {
	_, err := ask(ctx, c, protocol.FetchFiles, request)
	return err
}

// WriteFiles makes copies of a directory's files.
func (c *Client) WriteFiles(ctx context.Context, request protocol.WriteRequest) error {
	_, err := ask(ctx, c, protocol.WriteFiles, request)
	return err
}

// ListFiles calls visit for each file, which must read all of the content. Without contents and
// patterns, each directory comes right before all that is below it.
func (c *Client) ListFiles(ctx context.Context, request protocol.FilesRequest, visit func(_ protocol.ListedFile, content io.Reader) error) error {
	body, err := download(ctx, c, protocol.ListFiles, request)
	if err != nil {
		return err
	}
	defer body.Close()
	for listing := bufio.NewReaderSize(body, 128<<10); ; {
		var file protocol.ListedFile
		if err := file.ReadRecord(listing); err == io.EOF { //nolint:errorlint // only that one ends a whole listing
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(file, io.LimitReader(listing, file.Size)); err != nil {
			return err
		}
	}
}

// StoredFrames returns what the chunk cache has under each digest, unverified. It returns fewer if the server fails or is slow.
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

// collectWaits moves what the server has counted into the table. It starts no server.
func (c *Client) collectWaits(ctx context.Context) {
	c.mu.Lock()
	p := c.current
	c.mu.Unlock()
	if p.hasEnded() || p.overdue.Load() > 0 {
		return
	}
	_ = p.waitBriefly(ctx, func(ctx context.Context) error { // the report then lacks the latest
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
