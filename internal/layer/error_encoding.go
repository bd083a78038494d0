package layer

import (
	"encoding/json"
	"errors"
	"strconv"

	"github.com/opencontainers/go-digest"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// encodedError is the form in which an Error passes between the daemon and the FUSE server.
type encodedError struct {
	Fault      Fault
	Blob       digest.Digest
	HTTPStatus int
	Text       string
}

// MarshalJSON keeps only the text of Err, so that a call cancelled by the other process is never mistaken for a
// build cancelled by its user.
func (e *Error) MarshalJSON() ([]byte, error) {
	return json.Marshal(encodedError{e.Fault, e.Blob, e.HTTPStatus, e.Error()})
}

// UnmarshalJSON implements json.Unmarshaler.
func (e *Error) UnmarshalJSON(text []byte) error {
	var decoded encodedError
	err := json.Unmarshal(text, &decoded)
	*e = Error{decoded.Fault, decoded.Blob, decoded.HTTPStatus, errors.New(decoded.Text)}
	return err
}

const (
	errorDomain   = "lazylayer"
	blobKey       = "blob"
	httpStatusKey = "httpStatus"
)

// GRPCStatus preserves the error's fields when it is sent to a frontend or to buildx, which send it back as the
// build's result.
func (e *Error) GRPCStatus() *status.Status {
	plain := status.New(codes.Unknown, e.Error())
	detailed, err := plain.WithDetails(&errdetails.ErrorInfo{
		Domain: errorDomain, Reason: string(e.Fault),
		Metadata: map[string]string{blobKey: e.Blob.String(), httpStatusKey: strconv.Itoa(e.HTTPStatus)},
	})
	if err != nil {
		return plain
	}
	return detailed
}

func errorInStatus(err error) *Error {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == errorDomain {
			httpStatus, _ := strconv.Atoi(info.GetMetadata()[httpStatusKey])
			return &Error{Fault(info.GetReason()), digest.Digest(info.GetMetadata()[blobKey]), httpStatus, err}
		}
	}
	return nil
}
