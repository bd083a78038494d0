package ranges

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// header returns the request's Range header, which is empty for a whole blob.
func (r Request) header() string {
	if r.isWhole {
		return ""
	}
	return fmt.Sprintf("bytes=%d-%d", r.Offset, r.Offset+r.Length-1)
}

// OverHTTP makes one attempt at a request, for a route that is not a registry. get must send rangeHeader unless
// it is empty, and must use [StatusError] to turn a response without blob data into an error.
func OverHTTP(request Request, get func(rangeHeader string) (*http.Response, error)) (io.ReadCloser, error) {
	response, err := get(request.header()) //nolint:bodyclose // bodyOf hands it on
	if request.header() != "" && refusesRanges(StatusOf(err), true) {
		response, err = get("") //nolint:bodyclose // the same
	}
	if err != nil {
		return nil, err
	}
	return bodyOf(response, request)
}

func hasBytes(response *http.Response) bool {
	return response.StatusCode == http.StatusPartialContent || response.StatusCode == http.StatusOK
}

// refusesRanges reports whether the same request may work without its Range header. A 400 after a redirect does
// not count, because storage services also answer 400 to an expired signature.
func refusesRanges(code int, redirected bool) bool {
	return code == http.StatusRequestedRangeNotSatisfiable || code == http.StatusNotImplemented ||
		code == http.StatusBadRequest && !redirected
}

// badRange is the error for a response that cannot be used as the requested range.
type badRange string

func (b badRange) Error() string { return string(b) }

// bodyOf returns a response's bytes from the wanted offset on.
func bodyOf(response *http.Response, request Request) (io.ReadCloser, error) {
	start, err := startOfBody(response, request.Offset, request.Length)
	if err == nil && start == 0 && request.Offset > 0 && request.mayAskForWhole {
		err = Refusal(ErrNoRanges)
	}
	if err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return &skippingBody{ReadCloser: response.Body, skip: request.Offset - start}, nil
}

// startOfBody returns the blob offset at which a response begins, which is at or before offset.
func startOfBody(response *http.Response, offset, length int64) (start int64, err error) {
	if coding := response.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		return 0, badAnswer{badRange(fmt.Sprintf("asked for the blob as it is, got Content-Encoding %.100q", coding))}
	}
	contentRange := response.Header.Get("Content-Range")
	switch size := response.ContentLength; {
	case contentRange != "":
		if _, err := fmt.Sscanf(strings.ToLower(contentRange), "bytes %d-", &start); err == nil && 0 <= start && start <= offset {
			return start, nil
		}
	case size == length: // the body is the requested range, although Content-Range is missing
		return offset, nil
	case response.StatusCode == http.StatusOK && 0 <= size && size < offset+length:
		return 0, Refusal(fmt.Errorf("the blob has only %d bytes there", size))
	case response.StatusCode == http.StatusOK:
		return 0, nil
	}
	return 0, badAnswer{badRange(fmt.Sprintf("asked for bytes from %d, got Content-Range %.100q", offset, contentRange))}
}

// skippingBody discards the bytes before the wanted offset. It discards only a few per Read, so that a long
// skip counts as progress and not as a stall.
type skippingBody struct {
	io.ReadCloser
	skip int64
}

func (b *skippingBody) Read(dest []byte) (int, error) {
	if b.skip == 0 {
		return b.ReadCloser.Read(dest)
	}
	n, err := io.CopyN(io.Discard, b.ReadCloser, min(b.skip, 64<<10))
	b.skip -= n
	return 0, err
}

// statusError converts a registry's error response to an error that includes the registry's own message.
func statusError(response *http.Response, redirected bool) error {
	var body struct{ Errors []struct{ Message string } }
	var message string
	if json.NewDecoder(io.LimitReader(response.Body, 16<<10)).Decode(&body) == nil && len(body.Errors) > 0 && !redirected {
		message = body.Errors[0].Message
	}
	err := StatusError(response, message, redirected)
	if errors.As(err, new(badAnswer)) {
		return fmt.Errorf("after a redirect: %w", err)
	}
	return err
}

// StatusError returns the error for a response without blob data, marked with whether to retry. message is the
// server's message, and may be empty. Set mayGetNewURL if the request used a signed URL that the next attempt
// will replace.
func StatusError(response *http.Response, message string, mayGetNewURL bool) error {
	code := response.StatusCode
	var err error = Status(code)
	if message != "" {
		err = fmt.Errorf("%w: %.200q", err, message)
	}
	switch {
	case IsTemporaryStatus(code):
		return delayed{err, retryAfter(response.Header.Get("Retry-After"))}
	case mayGetNewURL && code != http.StatusNotFound:
		return badAnswer{err}
	default:
		return Refusal(err)
	}
}

func retryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return time.Until(date)
	}
	return 0
}
