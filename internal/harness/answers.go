package harness

// A client can treat an error with a body differently from a bare status, so injected faults answer as the real servers
// do. The codes come from the distribution spec, Distribution's source, the error tables of S3 and Azure, and Twirp's spec.

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
)

// RegistryError is an error in the format of the distribution spec.
type RegistryError struct {
	Status  int    `json:"-"`
	Code    string `json:"code"`
	Message string `json:"message"`
}

// GitLab's registry refuses a manifest that is past its limits with these errors.
var (
	TooManyReferences = RegistryError{http.StatusBadRequest, "MANIFEST_REFERENCE_LIMIT", "too many manifest references"}
	ManifestTooLarge  = RegistryError{http.StatusBadRequest, "MANIFEST_SIZE_LIMIT", "payload size limit exceeded"}
)

func (e RegistryError) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Docker-Distribution-Api-Version", "registry/2.0")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(w).Encode(map[string][]RegistryError{"errors": {e}})
}

// errorCodes has each service's code for a status. A service has none for a status that only a proxy before it sends.
var errorCodes = map[int]struct{ registry, s3, azure, twirp string }{
	http.StatusBadRequest:                   {"UNSUPPORTED", "InvalidRequest", "InvalidInput", "invalid_argument"},
	http.StatusUnauthorized:                 {"UNAUTHORIZED", "", "InvalidAuthenticationInfo", "unauthenticated"},
	http.StatusForbidden:                    {"DENIED", "AccessDenied", "AuthenticationFailed", "permission_denied"},
	http.StatusNotFound:                     {"BLOB_UNKNOWN", "NoSuchKey", "BlobNotFound", "not_found"},
	http.StatusMethodNotAllowed:             {"UNSUPPORTED", "MethodNotAllowed", "UnsupportedHttpVerb", ""},
	http.StatusRequestEntityTooLarge:        {"", "", "RequestBodyTooLarge", ""},
	http.StatusRequestedRangeNotSatisfiable: {"RANGE_INVALID", "InvalidRange", "InvalidRange", ""},
	http.StatusTooManyRequests:              {"TOOMANYREQUESTS", "", "", "resource_exhausted"},
	http.StatusInternalServerError:          {"UNKNOWN", "InternalError", "InternalError", "internal"},
	http.StatusNotImplemented:               {"", "NotImplemented", "", "unimplemented"},
	http.StatusServiceUnavailable:           {"UNAVAILABLE", "SlowDown", "ServerBusy", "unavailable"},
}

// Fail answers a request with an error status, and with the headers and body of the service that the request is for.
func Fail(w http.ResponseWriter, r *http.Request, status int) {
	codes, message := errorCodes[status], strings.ToLower(http.StatusText(status))
	isForRegistry := strings.HasPrefix(r.URL.Path, "/v2/")
	switch {
	case isForRegistry && status == http.StatusNotFound && strings.Contains(r.URL.Path, "/manifests/"):
		RegistryError{status, "MANIFEST_UNKNOWN", message}.ServeHTTP(w, r)
	case isForRegistry && codes.registry != "":
		RegistryError{status, codes.registry, message}.ServeHTTP(w, r)
	case strings.HasPrefix(r.URL.Path, "/twirp/") && codes.twirp != "":
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_ = json.NewEncoder(w).Encode(twirpError{Code: codes.twirp, Msg: message})
	case r.Header.Get("X-Amz-Date") != "" && codes.s3 != "":
		w.Header().Set("X-Amz-Request-Id", "0123456789ABCDEF")
		writeXMLError(w, status, codes.s3, message)
	case r.Header.Get("X-Ms-Version") != "" && codes.azure != "":
		w.Header().Set("X-Ms-Error-Code", codes.azure)
		writeXMLError(w, status, codes.azure, message)
	default:
		w.Header().Set("Content-Type", "text/html")
		w.WriteHeader(status)
		fmt.Fprintf(w, "<html>\r\n<head><title>%d %s</title></head>\r\n<body></body>\r\n</html>\r\n", status, http.StatusText(status))
	}
}

func writeXMLError(w http.ResponseWriter, status int, code, message string) {
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	fmt.Fprintf(w, `<?xml version="1.0" encoding="UTF-8"?>`+"\n<Error><Code>%s</Code><Message>%s</Message></Error>", code, message)
}
