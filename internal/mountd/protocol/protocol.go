// Package protocol defines the calls between the daemon and its FUSE server.
//
// FUSE is served by a child process because BuildKit reads snapshots itself, and a process that reads its own mount
// can deadlock so that not even SIGKILL ends it.
//
// Both directions use HTTP over unix sockets in the state directory. Both sides run the same binary, so the protocol
// needs no version. A call that fails on the other side returns a [layer.Error].
package protocol

import (
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

const (
	// Command is the hidden subcommand that runs the server.
	Command = "serve-mounts"
	// ListenerFD is the server's socket. The daemon opens it, so that calls can queue while the server starts.
	ListenerFD = 3
	// LockFD is the file on which the server holds a POSIX lock for as long as it lives.
	LockFD = 4

	// ServerSocket is where the server listens, in the state directory.
	ServerSocket = "mounts.sock"
	// DaemonSocket is where the daemon listens for the server's calls.
	DaemonSocket = "parent.sock"

	// PaceBesideSteps limits background downloads, in bytes per second, so that running steps keep enough bandwidth
	// and CPU.
	PaceBesideSteps = 32 << 20
)

// The daemon's calls to the server. The client's methods say what each does.
const (
	Open           Method[OpenRequest, Opened]                      = "/open"
	Mount          Method[MountRequest, Nothing]                    = "/mount"
	MountStored    Method[StoredMountRequest, Nothing]              = "/mount-stored"
	Anticipate     Method[[]layer.Layer, Nothing]                   = "/anticipate"
	Prefetch       Method[PrefetchRequest, fetch.Moment]            = "/prefetch"
	ReadsSince     Method[ReadsRequest, map[digest.Digest][]byte]   = "/reads-since"
	FetchFiles     Method[FilesRequest, Nothing]                    = "/fetch-files"
	WriteFiles     Method[WriteRequest, Nothing]                    = "/write-files"
	FetchRemaining Method[layer.Layer, Nothing]                     = "/fetch-remaining"
	HeldParts      Method[layer.Layer, []layer.Part]                = "/held-parts"
	DropAllBut     Method[[]digest.Digest, Nothing]                 = "/drop-all-but"
	Drop           Method[[]layer.Layer, Nothing]                   = "/drop"
	CheckIndex     Method[layer.Layer, Nothing]                     = "/check-index"
	Waits          Method[Nothing, map[digest.Digest]time.Duration] = "/waits"
	MountTars      Method[[]TarMount, Nothing]                      = "/mount-tars"

	ExpectedFiles    Download[layer.Chain]  = "/expected"
	ExpectedInStored Download[string]       = "/expected-in-stored"
	ListFiles        Download[FilesRequest] = "/list-files"
	StoredFrames     Download[[][]byte]     = "/stored-frames"
	RebuildBlob      Download[layer.Layer]  = "/rebuild"
	ReadHeld         Download[HeldRequest]  = "/read-held"
)

// ReportReadFailure is the server's only call to the daemon, apart from the requests of a [BlobSource].
const ReportReadFailure Method[ReadFailure, Nothing] = "/read-failure"

// Nothing is an empty request or response.
type Nothing struct{}

// OpenRequest names layers to fetch and verify.
type OpenRequest struct {
	Chain layer.Chain
	// Loose layers are opened in addition to Chain. Their parent layers need not be known.
	Loose []layer.Layer
}

// Opened says how much of a chain can be served.
type Opened struct {
	// Served lists the layers before the first one that FUSE cannot serve. Each lazy layer in the list carries the
	// actual size of its blob's tail.
	Served []layer.Layer
	// Declined says why the next layer cannot be served. It is nil if all layers are served.
	Declined *layer.Error
}

// MountRequest names a chain to mount.
type MountRequest struct {
	Chain layer.Chain
	// Dirs has one mount point for each layer, or "" for a layer that should not be mounted.
	Dirs    []string
	Warmers Warmers
}

// Warmers holds the IDs of the daemon's threads that read files ahead of a step. There are enough for a step's root
// file system and two cache mounts.
type Warmers [3]uint32

// StoredMountRequest names a stored cache mount to serve at Dir.
type StoredMountRequest struct {
	Stored storedmount.Stored
	// Listing is the content of the listing blob that Stored refers to.
	Listing []byte
	Dir     string
	Warmers Warmers
}

// TarMount is a small layer whose whole tar is in the request. In a list, each layer is stacked on the previous one.
type TarMount struct {
	Tar []byte
	Dir string
}

// PrefetchRequest names files in a chain's merged view.
type PrefetchRequest struct {
	Chain layer.Chain
	Paths []string
}

// ReadsRequest asks which parts of a chain have been read since Start, a moment that Prefetch returned.
type ReadsRequest struct {
	Chain layer.Chain
	Start fetch.Moment
}

// HeldRequest names one of the parts that HeldParts has listed.
type HeldRequest struct {
	Layer layer.Layer
	Part  layer.Part
}

// ReadFailure says why a read from the layer mounted at Dir is about to fail with EIO.
type ReadFailure struct {
	Dir   string
	Cause *layer.Error
}
