package ranges

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
)

// These errors of a strict [Blob] say that it is better downloaded whole.
var (
	ErrNoRanges  = errors.New("it does not serve ranges")
	ErrThrottled = errors.New("it keeps answering ranges with 429 Too Many Requests")
)

var errNoRoute = errors.New("no build has said where this blob is: import its cache again")

// Refusal marks an answer that asking again will not change.
func Refusal(err error) error { return refusal{err} }

type refusal struct{ error }

func (e refusal) Unwrap() error { return e.error }

// maxDoubts is how many doubtful answers in a row make a refusal.
const maxDoubts = 3

// doubtful is an answer that is wrong, but that a new request may not get: a signed URL is
// refused because it has expired, or one server among several mishandles ranges.
type doubtful struct{ error }

func (e doubtful) Unwrap() error { return e.error }

// delayed carries a Retry-After.
type delayed struct {
	error
	delay time.Duration
}

func (e delayed) Unwrap() error { return e.error }

// Delayed returns err, with the time that must pass before the next attempt.
func Delayed(err error, delay time.Duration) error { return delayed{err, delay} }

// DelayOf returns that time, or zero.
func DelayOf(err error) time.Duration {
	found, _ := errors.AsType[delayed](err)
	return found.delay
}

// silence is a request that got no byte for so long.
type silence time.Duration

func (s silence) Error() string { return fmt.Sprintf("no data for %s", time.Duration(s)) }

// Status is an answer without bytes.
type Status int

func (s Status) Error() string { return fmt.Sprintf("%d %s", int(s), http.StatusText(int(s))) }

// HTTPStatusCode is what [StatusOf] looks for.
func (s Status) HTTPStatusCode() int { return int(s) }

// StatusOf returns the HTTP status in an error of this package, of containerd or of the AWS SDK, or else zero.
func StatusOf(err error) int {
	var answer interface{ HTTPStatusCode() int }
	if errors.As(err, &answer) {
		return answer.HTTPStatusCode()
	}
	unexpected, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	return unexpected.StatusCode
}

// IsPassingStatus reports whether the same request may get another answer later.
func IsPassingStatus(code int) bool {
	return code == http.StatusTooManyRequests || code == http.StatusRequestTimeout || code >= http.StatusInternalServerError
}

// isFinal judges one attempt.
func isFinal(err error) bool {
	if errors.As(err, new(refusal)) || errors.As(err, new(*tls.CertificateVerificationError)) {
		return true
	}
	code := StatusOf(err)
	return code >= http.StatusMultipleChoices && !IsPassingStatus(code) && !errors.As(err, new(doubtful))
}

// Failure is the error of a read. It has the last error of each route.
type Failure struct {
	// IsRefusal is set if every route has refused, and unset if one may yet answer.
	IsRefusal bool
	causes    []error
}

func (f *Failure) Error() string {
	var texts []string
	for _, cause := range f.causes {
		texts = append(texts, cause.Error())
	}
	return strings.Join(texts, "; ")
}

func (f *Failure) Unwrap() []error { return f.causes }

// IsRefusal reports whether a read failed in a way that waiting will not mend.
func IsRefusal(err error) bool {
	failure, ok := errors.AsType[*Failure](err)
	return ok && failure.IsRefusal
}

// Wait says why a read gets no bytes. Neither text has anything that a server sent.
type Wait struct{ Host, Cause string }

func waitFor(host string, err error) Wait {
	switch code := StatusOf(err); {
	case err == nil || errors.As(err, new(silence)):
		return Wait{host, "it has not answered"}
	case code >= http.StatusMultipleChoices:
		return Wait{host, Status(code).Error()}
	default:
		return Wait{host, "the connection failed"}
	}
}
