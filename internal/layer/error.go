package layer

import (
	"cmp"
	"errors"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Fault says what is wrong with a layer.
type Fault string

// The faults.
const (
	// Unavailable means that the blob's source did not deliver.
	Unavailable Fault = "UNAVAILABLE"
	// Gone is Unavailable where another build can work: the fault passes, or that build will miss the cache.
	Gone Fault = "GONE"
	// Corrupt means that bytes arrived, and did not match their digest.
	Corrupt Fault = "CORRUPT"
	// Unsupported means that the layer is sound, but has to be extracted.
	Unsupported Fault = "UNSUPPORTED"
	// UnsupportedIndex means that the layer may still be streamed.
	UnsupportedIndex Fault = "UNSUPPORTED_INDEX"
	// Disproved means that the index lists other files than the tar holds. The layer may still be streamed.
	Disproved Fault = "DISPROVED"
	// ServerEnded means that the FUSE server died. It names no blob.
	ServerEnded Fault = "SERVER_ENDED"
	// Other is any other, such as a full disk.
	Other Fault = "OTHER"
)

// Error says which layer failed, and how. Its text is that of Err.
type Error struct {
	Fault Fault
	Blob  digest.Digest
	// HTTPStatus is the source's answer, or zero.
	HTTPStatus int
	Err        error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// SourceError marks an error of a blob's source.
func SourceError(blob digest.Digest, err error) *Error {
	return &Error{Fault: Unavailable, Blob: blob, HTTPStatus: ranges.StatusOf(err), Err: err}
}

// Classify returns an Error with all of err's text. One that err already holds gives the
// fault and the blob, since a layer can fail because of another below it.
func Classify(blob digest.Digest, err error) *Error {
	switch inner := ErrorIn(err); {
	case inner != nil:
		return &Error{inner.Fault, cmp.Or(inner.Blob, blob), inner.HTTPStatus, err}
	case errors.Is(err, index.ErrCorrupt):
		return &Error{Fault: Corrupt, Blob: blob, Err: err}
	case errors.Is(err, index.ErrUnsupported):
		return &Error{Fault: Unsupported, Blob: blob, Err: err}
	default:
		return &Error{Fault: Other, Blob: blob, Err: err}
	}
}

// ErrorIn returns the outermost Error in err, or nil. err may have come over gRPC.
func ErrorIn(err error) *Error {
	if found, ok := errors.AsType[*Error](err); ok {
		return found
	}
	return errorInStatus(err)
}

// FaultOf is empty if err holds no Error.
func FaultOf(err error) Fault {
	if found := ErrorIn(err); found != nil {
		return found.Fault
	}
	return ""
}
