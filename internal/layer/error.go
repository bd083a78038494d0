package layer

import (
	"cmp"
	"errors"
	"fmt"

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
	// Gone is like Unavailable, but a new build can succeed, because the fault is temporary or because that
	// build will miss the cache.
	Gone Fault = "GONE"
	// Corrupt means that bytes arrived, and did not match their digest.
	Corrupt Fault = "CORRUPT"
	// Unsupported means that the layer is valid, but has to be extracted.
	Unsupported Fault = "UNSUPPORTED"
	// UnsupportedIndex means that the index cannot be used. The layer may still be streamed.
	UnsupportedIndex Fault = "UNSUPPORTED_INDEX"
	// Disproved means that the index disagrees with the tar. The layer may still be streamed.
	Disproved Fault = "DISPROVED"
	// ServerEnded means that the FUSE server died. It names no blob.
	ServerEnded Fault = "SERVER_ENDED"
	// Other is any other fault, such as a full disk.
	Other Fault = "OTHER"
)

// Error says which layer failed, and how. Its message is the message of Err.
type Error struct {
	Fault Fault
	Blob  digest.Digest
	// HTTPStatus is the status that the source responded with, or zero.
	HTTPStatus int
	Err        error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// SourceError wraps an error from a blob's source as Unavailable.
func SourceError(blob digest.Digest, err error) *Error {
	return &Error{Fault: Unavailable, Blob: blob, HTTPStatus: ranges.StatusOf(err), Err: err}
}

// Classify wraps err in an Error with the same message. If err already holds an Error, that Error supplies the
// fault and the blob, because a layer can fail on account of another layer below it.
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

// retryText is the message that pipelines match to retry a build. It is documented, and must never change.
const retryText = "lazylayer: a cached layer is no longer available; run the build again"

// WithRetryText wraps the error of a build that can succeed if it is run again.
func WithRetryText(err error) error {
	failure := Classify("", err)
	return &Error{Gone, failure.Blob, failure.HTTPStatus, fmt.Errorf("%s: %w", retryText, err)}
}

// ErrorIn returns the outermost Error in err, or nil. err may have come over gRPC.
func ErrorIn(err error) *Error {
	if found, ok := errors.AsType[*Error](err); ok {
		return found
	}
	return errorInStatus(err)
}

// FaultOf returns the Fault of the Error in err, or "" if there is none.
func FaultOf(err error) Fault {
	if found := ErrorIn(err); found != nil {
		return found.Fault
	}
	return ""
}
