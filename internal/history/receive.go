package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/containerd/platforms"
	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/contentsource"
)

// Blobs are downloaded concurrently, as long as their buffers fit in memoryBudget.
const (
	memoryBudget = 4 * fetch.MaxBuffered
	leastCost    = memoryBudget / 128
)

// remote is the connection to the builder during one export.
type remote struct {
	connection grpc.ClientConnInterface
	control    controlapi.ControlClient
	// heard restarts the timeout for the builder's silence, and reports progress.
	heard func(expected, arrived int64)
}

type received struct {
	selection
	platform string
}

// receive fetches everything that an export needs from the builder. The returned records refer to the scrubbed traces.
func receive(ctx context.Context, connection grpc.ClientConnInterface, into *spool, options Options) (found received, err error) {
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	patience := options.Timeout
	if patience <= 0 {
		patience = math.MaxInt64
	}
	silence := fmt.Errorf("the connection to the builder was lost: it was silent for %s", patience)
	watchdog := time.AfterFunc(patience, func() { abort(silence) })
	defer watchdog.Stop()
	builder := remote{connection, controlapi.NewControlClient(connection), func(expected, arrived int64) {
		watchdog.Reset(patience)
		if options.OnProgress != nil {
			options.OnProgress(expected, arrived)
		}
	}}

	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		found.platform, err = builder.defaultPlatform(groupCtx)
		return err
	})
	group.Go(func() (err error) {
		found.selection, err = builder.choose(groupCtx, options)
		if err != nil {
			return err
		}
		return builder.receiveBlobs(groupCtx, found.records, into)
	})
	err = group.Wait()
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return found, err
}

// explain rewords the error of a call.
func explain(err error) error {
	switch answer := status.Convert(err); answer.Code() {
	case codes.Unavailable:
		return fmt.Errorf("the connection to the builder was lost: %s", answer.Message())
	case codes.Unimplemented:
		return fmt.Errorf("this is no buildkitd with a build history, which came in v0.11: %s", answer.Message())
	case codes.NotFound:
		return fmt.Errorf("the builder no longer has it: %s", answer.Message())
	default:
		return errors.New(answer.Message())
	}
}

func (r remote) defaultPlatform(ctx context.Context) (string, error) {
	workers, err := r.control.ListWorkers(ctx, &controlapi.ListWorkersRequest{})
	if err != nil {
		return "", explain(err)
	}
	for _, worker := range workers.GetRecord() {
		if supported := worker.GetPlatforms(); len(supported) > 0 {
			return platforms.FormatAll(platforms.Normalize(supported[0].Spec())), nil
		}
	}
	return "", nil
}

func (r remote) receiveBlobs(ctx context.Context, records []*record, into *spool) error {
	parts, err := distinctParts(records)
	if err != nil {
		return err
	}
	for _, p := range parts {
		r.heard(p.blob.Size, 0)
	}
	kept := make([]ocispec.Descriptor, len(parts))
	budget := semaphore.NewWeighted(memoryBudget)
	group, groupCtx := errgroup.WithContext(ctx)
	for i, p := range parts {
		group.Go(func() error {
			cost := min(max(p.blob.Size, leastCost), fetch.MaxBuffered)
			err := budget.Acquire(groupCtx, cost)
			if err == nil {
				defer budget.Release(cost)
				kept[i], err = r.receivePart(groupCtx, p, into)
			}
			if err != nil {
				return fmt.Errorf("the %s of record %s (%s): %w", p.role, p.ref, p.blob.Digest, err)
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	scrubbed := map[string]ocispec.Descriptor{}
	for i, p := range parts {
		scrubbed[p.blob.Digest.String()] = kept[i]
	}
	for _, record := range records {
		if trace := record.GetTrace(); trace != nil {
			trace.Digest, trace.Size = scrubbed[trace.Digest].Digest.String(), scrubbed[trace.Digest].Size
		}
	}
	return nil
}

func distinctParts(records []*record) (distinct []part, err error) {
	seen := map[digest.Digest]bool{}
	for _, record := range records {
		for _, p := range partsOf(record) {
			if p.blob.Digest.Validate() != nil || p.blob.Size < 0 {
				return nil, fmt.Errorf("record %s is damaged: its %s has the digest %q and %d bytes",
					p.ref, p.role, p.blob.Digest, p.blob.Size)
			}
			if !seen[p.blob.Digest] {
				seen[p.blob.Digest], distinct = true, append(distinct, p)
			}
		}
	}
	return distinct, nil
}

// receivePart downloads a blob into the spool and returns the stored blob's descriptor. For a trace, that
// describes the scrubbed copy.
func (r remote) receivePart(ctx context.Context, p part, into *spool) (kept ocispec.Descriptor, err error) {
	file, err := into.newFile()
	if err != nil {
		return kept, err
	}
	source := contentsource.Source{Connection: r.connection, Blob: p.blob.Digest, Explain: explain}
	blob := fetch.NewBuffered(ctx, source, p.blob.Size)
	defer blob.Close()
	verified := &verifyingReader{
		blob: io.NewSectionReader(blob, 0, p.blob.Size), want: p.blob, got: p.blob.Digest.Algorithm().Digester(), heard: r.heard,
	}
	kept = p.blob
	if p.role == roleTrace {
		kept, err = writeScrubbed(file, verified)
	} else {
		_, err = io.Copy(file, verified)
	}
	if err == nil {
		into.keep(kept.Digest, file)
	}
	return kept, err
}

func writeScrubbed(file io.WriteSeeker, trace *verifyingReader) (scrubbed ocispec.Descriptor, err error) {
	digester := trace.want.Digest.Algorithm().Digester()
	err = scrubTrace(io.MultiWriter(file, digester.Hash()), trace)
	// A damaged trace first shows up as bad JSON, but a digest mismatch is the clearer error, so prefer it.
	if _, damage := io.Copy(io.Discard, trace); damage != nil || err != nil {
		return scrubbed, cmp.Or(damage, err)
	}
	scrubbed.Digest = digester.Digest()
	scrubbed.Size, err = file.Seek(0, io.SeekCurrent)
	return scrubbed, err
}
