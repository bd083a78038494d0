package compress

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/moby/buildkit/util/leaseutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
)

// jobKey identifies a job by its source, which is a step's record or a blob, and by the format of its output. Builds share a
// zstd:chunked blob whatever its level.
type jobKey struct {
	source string
	format format
}

func keyOf(source string, f format) jobKey {
	if f.layout != gzipBlocks {
		f.level = 0
	}
	return jobKey{source, f}
}

// job makes one blob of one layer, once for all running builds that need it. The blob is stored, but not attached to a
// record. If it were attached, BuildKit would put it into every image and export it even with mode=min.
type job struct {
	key    jobKey
	format format
	blob   *Blob
	users  int // guarded by jobTable.mu

	start    sync.Once
	pass     *pass
	isUrgent atomic.Bool // an export waits for it

	done     chan struct{}
	lease    *leaseutil.LeaseRef
	desc     ocispec.Descriptor
	tarStart digest.Digest
	err      error
}

// pass reads a layer once, for several jobs. It is cancelled when all of them have been dropped.
type pass struct {
	ctx     context.Context
	cancel  context.CancelFunc
	jobs    []*job
	dropped atomic.Int32
}

func (p *pass) isUrgent() bool {
	return slices.ContainsFunc(p.jobs, func(j *job) bool { return j.isUrgent.Load() })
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

// runJobs starts one pass for those of the jobs that have not been started, and waits for the first job. The pass goes on
// if ctx ends. release is called once work is no longer needed.
func runJobs(ctx context.Context, jobs []*job, release func(), work func(*pass) error) error {
	p := &pass{}
	for _, j := range jobs {
		j.start.Do(func() { j.pass, p.jobs = p, append(p.jobs, j) })
	}
	if len(p.jobs) == 0 {
		release()
	} else {
		p.ctx, p.cancel = context.WithCancel(context.Background())
		go func() {
			err := builds.CatchPanic(func() error { return work(p) })
			release()
			for _, j := range p.jobs {
				j.err = err
				j.blob.end(j.desc, err)
				close(j.done)
			}
		}()
	}
	select {
	case <-jobs[0].done:
		return jobs[0].err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (j *job) hasEnded() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func (j *job) hasFailed() bool { return j.hasEnded() && j.err != nil }

// drop frees a job that has no more users. It does not wait for a pass that another build's job still needs.
func (j *job) drop() {
	j.start.Do(func() { close(j.done) })
	if p := j.pass; p != nil && int(p.dropped.Add(1)) == len(p.jobs) {
		p.cancel()
	} else if !j.hasEnded() {
		go j.free()
		return
	}
	j.free()
}

func (j *job) free() {
	<-j.done
	j.blob.end(ocispec.Descriptor{}, context.Canceled)
	_ = j.blob.Close()
	if j.lease != nil {
		_ = j.lease.Discard(context.Background()) // on failure, the lease expires eventually
	}
}
