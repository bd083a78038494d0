package fs

import (
	"fmt"
	"slices"
	"sync"

	"github.com/moby/sys/user"
	"github.com/moby/sys/userns"
)

// host is what about this process changes the result of an extraction.
type host struct {
	rootless   bool
	uids, gids []user.IDMap
}

var currentHost = sync.OnceValues(func() (h host, err error) {
	if h.rootless = userns.RunningInUserNS(); !h.rootless {
		return h, nil
	}
	if h.uids, err = user.CurrentProcessUIDMap(); err == nil {
		h.gids, err = user.CurrentProcessGIDMap()
	}
	if err != nil {
		return h, fmt.Errorf("reading the user namespace's IDs: %w", err)
	}
	return h, nil
})

func (h host) canOwn(uid, gid uint32) bool {
	mapped := func(ranges []user.IDMap, id int64) bool {
		return slices.ContainsFunc(ranges, func(r user.IDMap) bool { return r.ID <= id && id < r.ID+r.Count })
	}
	return !h.rootless || mapped(h.uids, int64(uid)) && mapped(h.gids, int64(gid))
}

func (h host) opaqueXattr() string {
	if h.rootless {
		return "user.overlay.opaque"
	}
	return "trusted.overlay.opaque"
}
