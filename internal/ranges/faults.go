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

// A strict [Blob] returns these errors when it is better to download the whole blob.
var (
	ErrNoRanges  = errors.New("it does not serve ranges")
	ErrThrottled = errors.New("it keeps answering ranges with 429 Too Many Requests")
)

var errNoRoute = errors.New("no build has said where this blob is: import its cache again")

// Refusal marks an error as permanent, so that the request is not retried.
func Refusal(err error) error { return refusal{err} }

type refusal struct{ error }

func (e refusal) Unwrap() error { return e.error }

// maxBadAnswers is how many bad answers in a row count as a refusal.
const maxBadAnswers = 3

// badAnswer marks a wrong response that a retry may fix. For example, a signed URL has expired, or one server
// among several mishandles ranges.
type badAnswer struct{ error }

func (e badAnswer) Unwrap() error { return e.error }

// delayed is an error with a Retry-After delay.
type delayed struct {
	error
	delay time.Duration
}

func (e delayed) Unwrap() error { return e.error }

// Delayed wraps err with the time that must pass before the next attempt.
func Delayed(err error, delay time.Duration) error { return delayed{err, delay} }

// DelayOf returns the delay that an error was wrapped with, or zero.
func DelayOf(err error) time.Duration {
	found, _ := errors.AsType[delayed](err)
	return found.delay
}

// stallError is the error of a request that received no byte for the given duration.
type stallError time.Duration

func (s stallError) Error() string { return fmt.Sprintf("no data for %s", time.Duration(s)) }

// Status is the error for an HTTP response that carries no blob data.
type Status int

func (s Status) Error() string { return fmt.Sprintf("%d %s", int(s), http.StatusText(int(s))) }

// HTTPStatusCode returns the status code, for [StatusOf].
func (s Status) HTTPStatusCode() int { return int(s) }

// StatusOf returns the HTTP status in an error from this package, containerd or the AWS SDK, or zero if there is none.
func StatusOf(err error) int {
	var answer interface{ HTTPStatusCode() int }
	if errors.As(err, &answer) {
		return answer.HTTPStatusCode()
	}
	unexpected, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	return unexpected.StatusCode
}

// IsTemporaryStatus reports whether an HTTP status is temporary, so that a retry may succeed.
func IsTemporaryStatus(code int) bool {
	return code == http.StatusTooManyRequests || code == http.StatusRequestTimeout || code >= http.StatusInternalServerError
}

// isFinal reports whether an attempt's error is permanent.
func isFinal(err error) bool {
	if errors.As(err, new(refusal)) || errors.As(err, new(*tls.CertificateVerificationError)) {
		return true
	}
	code := StatusOf(err)
	return code >= http.StatusMultipleChoices && !IsTemporaryStatus(code) && !errors.As(err, new(badAnswer))
}

// Failure is the error of a failed read. It holds the last error of each route.
type Failure struct {
	// IsRefusal is set if every route failed permanently, and unset if a route may still answer later.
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

// IsRefusal reports whether a read failed permanently, so that a retry will not help.
func IsRefusal(err error) bool {
	failure, ok := errors.AsType[*Failure](err)
	return ok && failure.IsRefusal
}

// Wait says why a read is receiving no bytes. Neither field contains text that a server sent.
type Wait struct{ Host, Cause string }

func waitFor(host string, err error) Wait {
	switch code := StatusOf(err); {
	case err == nil || errors.As(err, new(stallError)):
		return Wait{host, "it has not answered"}
	case code >= http.StatusMultipleChoices:
		return Wait{host, Status(code).Error()}
	default:
		return Wait{host, "the connection failed"}
	}
}
