// Package mountserver serves FUSE from a supervised child process, because
// BuildKit reads snapshots itself and a process that reads its own mount can
// deadlock beyond the reach of SIGKILL.
//
// The child holds indexes, trees, streamed tars and the chunk cache. It has no
// network and no credentials: it asks the parent for ranges of blobs. Both
// directions are HTTP over unix sockets in the state directory, between two copies
// of one binary, so the protocol needs no version.
//
// An unmounted layer is an empty directory, which would make a build silently
// wrong. Call [Client.Mount] before every use of one.
package mountserver

import (
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
)

// Command is the hidden subcommand under which the binary must call [Serve].
const Command = "serve-mounts"

// Opened says how much of a chain can be served.
type Opened struct {
	// Served holds each layer up to the first that has to be extracted. A lazy
	// one has the true size of its tail.
	Served []Layer
	// Declined says why that layer has to be, if there is one.
	Declined *Declined
}

// Declined is a sound layer that FUSE cannot serve.
type Declined struct {
	Reason string
	// ForItsIndex is set if it may do better when it is streamed.
	ForItsIndex bool
}

func (d *Declined) Error() string { return d.Reason }

type openRequest struct {
	Chain Chain
	// Loose layers are opened after it, without knowing what they stand on.
	Loose []Layer
}

type mountRequest struct {
	Chain  Chain
	Dirs   []string // per layer; empty where nothing is to be mounted
	Warmer uint32
}

type prefetchRequest struct {
	Chain Chain
	Paths []string
}

type readFailure struct {
	Dir   string
	Cause string
}

// Guess lists files of the layer mounted at Dir that a step is likely to open soon.
type Guess struct {
	Dir   string
	Files []fs.Expected
}

type nothing struct{}

const (
	methodOpen        method[openRequest, Opened]                      = "/open"
	methodMount       method[mountRequest, nothing]                    = "/mount"
	methodAnticipate  method[[]Layer, nothing]                         = "/anticipate"
	methodPrefetch    method[prefetchRequest, nothing]                 = "/prefetch"
	methodProfiles    method[[]Layer, map[digest.Digest]fetch.Profile] = "/profiles"
	methodComplete    method[Layer, bool]                              = "/complete"
	methodKeepOnly    method[[]digest.Digest, nothing]                 = "/keep-only"
	methodCheck       method[Layer, string]                            = "/check"
	methodWaits       method[nothing, map[digest.Digest]time.Duration] = "/waits"
	methodPing        method[nothing, nothing]                         = "/ping"
	methodReadFailure method[readFailure, nothing]                     = "/read-failure"
	methodGuess       method[Guess, nothing]                           = "/guess"

	downloadExpected download[Chain] = "/expected"
	downloadRebuilt  download[Layer] = "/rebuild"
)
