package cachemounts

// One of a step's cache mounts may hold the sources of what another holds. If the two were last used with other copies
// of each other, as when they come from two imports, their times say nothing. Nor can one be made older, because
// either may be the source. So one of them starts empty.

import (
	"context"
	"errors"
	"fmt"

	"github.com/moby/buildkit/identity"
)

var errOtherHistory = errors.New("it was last used with another copy")

// pairWithOthers checks the mount against each mount that the step has already opened.
func (m *mount) pairWithOthers(ctx context.Context, step *attempt, users []*Build) error {
	for _, other := range step.opened {
		if !other.hasComparedTimes {
			continue
		}
		err := m.pairWith(other.mount, other.hasEarlierFiles && m.ages.newest != noTime)
		if errors.Is(err, errOtherHistory) {
			err = m.emptyForTimes(ctx, users, fmt.Errorf("%w of cache mount %s", err, other.label()))
			if err == nil {
				err = m.pairWith(other.mount, false)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// pairWith gives both mounts a new common mark. With mustMatch, their old marks must be equal.
func (m *mount) pairWith(other *mount, mustMatch bool) error {
	m.manager.pairing.Lock()
	defer m.manager.pairing.Unlock()
	if mustMatch && m.notes().Peers[other.label()] != other.notes().Peers[m.label()] {
		return errOtherHistory
	}
	mark := identity.NewID()
	return errors.Join(m.markPeer(other.label(), mark), other.markPeer(m.label(), mark))
}

func (m *mount) markPeer(name, mark string) error {
	return m.changeNotes(func(n *notes) {
		if n.Peers == nil {
			n.Peers = map[string]string{}
		}
		n.Peers[name] = mark
	})
}
