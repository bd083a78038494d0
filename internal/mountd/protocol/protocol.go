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
	Open           Method[OpenRequest, Opened]                       = "/open"
	Mount          Action[MountRequest]                              = "/mount"
	Anticipate     Action[[]layer.Layer]                             = "/anticipate"
	Prefetch       Method[PrefetchRequest, fetch.Moment]             = "/prefetch"
	ReadsSince     Method[ReadsRequest, map[digest.Digest][]byte]    = "/reads-since"
	FetchFiles     Action[FilesRequest]                              = "/fetch-files"
	WriteFiles     Action[WriteRequest]                              = "/write-files"
	FetchRemaining Action[layer.Layer]                               = "/fetch-remaining"
	Reopen         Action[layer.Layer]                               = "/reopen"
	HeldParts      Method[layer.Layer, []layer.Part]                 = "/held-parts"
	DropAllBut     Action[[]digest.Digest]                           = "/drop-all-but"
	Drop           Action[[]layer.Layer]                             = "/drop"
	CheckIndex     Action[layer.Layer]                               = "/check-index"
	Waits          Method[struct{}, map[digest.Digest]time.Duration] = "/waits"
	MountTars      Action[[]TarMount]                                = "/mount-tars"

	MountCache           Action[CacheMountRequest]          = "/mount-cache"
	Checkpoint           Action[string]                     = "/checkpoint"
	Snapshot             Method[string, CacheMountSnapshot] = "/snapshot"
	OpenChunks           Stream[layer.Layer]                = "/open-chunks"
	ExpectedInCacheMount Stream[string]                     = "/expected-in-cache-mount"

	ExpectedFiles Stream[[]string]     = "/expected"
	ListFiles     Stream[FilesRequest] = "/list-files"
	ReadHeld      Stream[HeldRequest]  = "/read-held"
)

// ReportReadFailure is the server's only call to the daemon, apart from the requests of a [BlobSource].
const ReportReadFailure Action[ReadFailure] = "/read-failure"

// Settings are the server's second argument, as JSON. The first is the state directory.
type Settings struct {
	// CacheSize is passed to [fetch.OpenCache].
	CacheSize int64
	// Warmers holds the IDs of the daemon's threads that read files ahead of a step.
	Warmers []uint32
}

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
	Dirs []string
}

// CacheMountRequest names a lazy cache mount to serve at Dir.
type CacheMountRequest struct {
	Stored storedmount.Stored
	// Listing is the content of the listing blob that Stored refers to. If it is nil, the listing in Files is used.
	Listing []byte
	Files   storedmount.LazyFiles
	Dir     string
}

// CacheMountSnapshot is a lazy cache mount while steps are using it.
type CacheMountSnapshot struct {
	Listing []byte
	// Unfinished counts the files that Listing lacks because they are being written to.
	Unfinished int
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
