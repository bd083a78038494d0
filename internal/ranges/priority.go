package ranges

import (
	"context"
	"slices"
	"sync"
)

// Priority marks a background read, which no process is waiting for yet. A read without a Priority is urgent.
type Priority struct {
	once   sync.Once
	raised chan struct{}
}

// NewPriority returns a Priority that has not been raised.
func NewPriority() *Priority { return &Priority{raised: make(chan struct{})} }

// Raise makes the read urgent.
func (p *Priority) Raise() { p.once.Do(func() { close(p.raised) }) }

// Raised returns a channel that Raise closes.
func (p *Priority) Raised() <-chan struct{} { return p.raised }

// IsUrgent reports whether p has been raised. A nil Priority is always urgent.
func (p *Priority) IsUrgent() bool {
	if p == nil {
		return true
	}
	select {
	case <-p.raised:
		return true
	default:
		return false
	}
}

type priorityKey struct{}

// WithPriority returns a context that gives priority p to the ranges read under it.
func WithPriority(ctx context.Context, p *Priority) context.Context {
	return context.WithValue(ctx, priorityKey{}, p)
}

// InBackground is like WithPriority, for reads that never become urgent.
func InBackground(ctx context.Context) context.Context { return WithPriority(ctx, NewPriority()) }

// PriorityOf returns the Priority that WithPriority set on ctx, or nil.
func PriorityOf(ctx context.Context) *Priority {
	p, _ := ctx.Value(priorityKey{}).(*Priority)
	return p
}

// slots limits the concurrent range requests to one registry. Urgent requests go first. If background requests
// hold every slot, an urgent request gets one extra slot, just as BuildKit has an extra one for manifests.
type slots struct {
	limit int

	mu                 sync.Mutex
	urgent, background int
	queue              []*slotRequest
}

type slotRequest struct {
	priority *Priority
	granted  chan *int // receives the counter to decrement on release
}

func (s *slots) acquire(ctx context.Context) (release func(), err error) {
	request := &slotRequest{PriorityOf(ctx), make(chan *int, 1)}
	var raised <-chan struct{}
	if request.priority != nil {
		raised = request.priority.Raised()
	}
	s.change(func() { s.queue = append(s.queue, request) })
	for {
		select {
		case count := <-request.granted:
			return func() { s.change(func() { *count-- }) }, nil
		case <-raised:
			raised = nil
			s.change(func() {})
		case <-ctx.Done():
			s.change(func() {
				s.queue = slices.DeleteFunc(s.queue, func(other *slotRequest) bool { return other == request })
				if len(request.granted) > 0 {
					*<-request.granted--
				}
			})
			return nil, context.Cause(ctx)
		}
	}
}

// change calls apply under the lock, and then hands out the free slots.
func (s *slots) change(apply func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	apply()
	for len(s.queue) > 0 {
		next, count := slices.IndexFunc(s.queue, func(r *slotRequest) bool { return r.priority.IsUrgent() }), &s.urgent
		if s.urgent+s.background >= s.limit && (next < 0 || s.urgent > 0) {
			return
		}
		if next < 0 {
			next, count = 0, &s.background
		}
		*count++
		s.queue[next].granted <- count
		s.queue = slices.Delete(s.queue, next, next+1)
	}
}
