package cachemounts

// Go touches each entry that it uses, and only a hash shows that the content is the same. That work
// starts when a step lets go of the mount, and so goes on beside whatever comes before the export.

import (
	"context"
	"slices"

	"github.com/lazylayer/lazylayer/internal/cachemount"
)

// hashing runs outside the mount's turn, and must be stopped before a step can write.
type hashing struct {
	stop   context.CancelFunc
	done   chan struct{}
	hashes cachemount.Hashes
}

// startHashing does nothing unless one of the builds will export a mount that has been stored before.
func (m *mount) startHashing(users []*Build) {
	name, below, known := m.name.Load(), m.seed, m.known
	if name == nil || below == nil && len(known) == 0 {
		return
	}
	i := slices.IndexFunc(users, func(b *Build) bool { return b.exportsMount(name.ID) })
	if i < 0 {
		return
	}
	ctx, stop := context.WithCancel(users[i].ctx)
	h := &hashing{stop, make(chan struct{}), m.stopHashing()}
	m.hashing = h
	go func() {
		defer close(h.done)
		dir, err := m.directory(ctx)
		if err != nil || dir.isEmpty() {
			return
		}
		if root, err := dir.scan(ctx, *name, below); err == nil { // the export reports an error
			h.hashes = cachemount.HashTouched(ctx, root, known, h.hashes)
		}
	}()
}

// stopHashing returns what has been hashed so far.
func (m *mount) stopHashing() cachemount.Hashes {
	if m.hashing == nil {
		return nil
	}
	m.hashing.stop()
	<-m.hashing.done
	return m.hashing.hashes
}
