package compress

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/moby/buildkit/util/leaseutil"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
)

// jobKey identifies a job by its source, which is a step's record or a blob, and by the layout of its output.
type jobKey struct {
	source       string
	sharesFrames bool
}

// job compresses one layer, once for all running builds that need it. The blob is stored, but not attached to a
// record. If it were attached, BuildKit would put it into gzip images and export it even with mode=min.
type job struct {
	key    jobKey
	format format
	blob   *Blob
	users  int // guarded by jobTable.mu

	ctx      context.Context
	cancel   context.CancelCauseFunc
	start    sync.Once
	isUrgent atomic.Bool // an export waits for it

	done  chan struct{}
	lease *leaseutil.LeaseRef
	desc  ocispec.Descriptor
	err   error
}

// jobTable has the jobs of all running builds.
type jobTable struct {
	mu   sync.Mutex
	jobs map[jobKey]*job
}

// join returns the job with the given key, or a new one if that has failed. The caller must leave it.
func (t *jobTable) join(key jobKey, f format) *job {
	t.mu.Lock()
	defer t.mu.Unlock()
	j := t.jobs[key]
	if j == nil || j.hasFailed() {
		j = &job{key: key, format: f, blob: newBlob(), done: make(chan struct{})}
		j.ctx, j.cancel = context.WithCancelCause(context.Background())
		if t.jobs == nil {
			t.jobs = map[jobKey]*job{}
		}
		t.jobs[key] = j
	}
	j.users++
	return j
}

// leave drops the job if the caller was its last user.
func (t *jobTable) leave(j *job) {
	t.mu.Lock()
	j.users--
	isLast := j.users == 0
	if isLast && t.jobs[j.key] == j {
		delete(t.jobs, j.key)
	}
	t.mu.Unlock()
	if isLast {
		j.drop()
	}
}

// run starts work unless the job has been started, and waits for the job. The job goes on if ctx ends. release is
// called once work is no longer needed.
func (j *job) run(ctx context.Context, release func(), work func() (ocispec.Descriptor, error)) (ocispec.Descriptor, error) {
	isFirst := false
	j.start.Do(func() { isFirst = true })
	if isFirst {
		go func() {
			defer close(j.done)
			defer release()
			j.err = builds.CatchPanic(func() (err error) {
				j.desc, err = work()
				return err
			})
			j.blob.end(j.desc, j.err)
		}()
	} else {
		release()
	}
	select {
	case <-j.done:
		return j.desc, j.err
	case <-ctx.Done():
		return ocispec.Descriptor{}, context.Cause(ctx)
	}
}

func (j *job) hasFailed() bool {
	select {
	case <-j.done:
		return j.err != nil
	default:
		return false
	}
}

// drop cancels a job that has no more users, and frees its resources.
func (j *job) drop() {
	j.cancel(nil)
	j.start.Do(func() { close(j.done) })
	<-j.done
	j.blob.end(ocispec.Descriptor{}, context.Canceled)
	_ = j.blob.Close()
	if j.lease != nil {
		_ = j.lease.Discard(context.WithoutCancel(j.ctx)) // on failure, the lease expires eventually
	}
}
