package ranges

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/auth"
)

const (
	// maxChallenges allows enough challenges for BuildKit's authorizer to log in again. That authorizer drops
	// its token only at the second challenge.
	maxChallenges = 3
	// maxTokenWait is the timeout for getting a token. BuildKit's authorizer holds a lock while it waits, and
	// all hosts of a repository share that lock.
	maxTokenWait = 30 * time.Second
)

// tokenStatus finds a token server's HTTP status in an error's text. When a build's client requests the token,
// the text is all that reaches the daemon.
var tokenStatus = regexp.MustCompile(`unexpected status[^\n]*: ([3-5]\d\d) `)

// login handles authentication for one request, at a registry and at the hosts that the registry redirects to.
// It is needed because authorizers renew a token only if a 401 names an error, but registries also reject an
// expired token with a bare 401 or a 403.
type login struct {
	authorizer docker.Authorizer // may be nil
	challenges []*http.Response
	// afterForbidden is set after a 403, which carries no challenge. The next request is then sent without the
	// token, to get a challenge.
	afterForbidden bool
	forbidden      error
}

func (l *login) authorize(request *http.Request) error {
	if l.authorizer == nil || l.afterForbidden {
		return nil
	}
	ctx, cancel := context.WithTimeout(request.Context(), maxTokenWait)
	defer cancel()
	err := l.authorizer.Authorize(ctx, request)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("authorizing: %w", WithoutURL(err))
	if match := tokenStatus.FindStringSubmatch(err.Error()); match != nil {
		if code, _ := strconv.Atoi(match[1]); !IsTemporaryStatus(code) {
			return Refusal(err)
		}
	}
	return err
}

// answer handles an error response. It returns nil if the request should be retried.
func (l *login) answer(ctx context.Context, response *http.Response, refused error) error {
	sentToken := strings.HasPrefix(response.Request.Header.Get("Authorization"), "Bearer ")
	wasAnonymous := l.afterForbidden
	l.afterForbidden = false
	switch code := response.StatusCode; {
	case l.authorizer == nil || len(l.challenges) == maxChallenges:
		return refused
	case code == http.StatusForbidden && sentToken && !wasAnonymous:
		l.afterForbidden, l.forbidden = true, refused
		return nil
	case code != http.StatusUnauthorized:
		return refused
	}
	if sentToken || wasAnonymous {
		markTokenInvalid(response.Header)
	}
	l.challenges = append(l.challenges, response) //nolint:bodyclose // by the caller
	if err := l.authorizer.AddResponses(ctx, l.challenges); err != nil {
		return fmt.Errorf("%w: %w", cmp.Or(l.forbidden, refused), WithoutURL(err))
	}
	return nil
}

func markTokenInvalid(header http.Header) {
	if slices.ContainsFunc(auth.ParseAuthHeader(header), func(c auth.Challenge) bool { return c.Parameters["error"] != "" }) {
		return
	}
	challenges := header["Www-Authenticate"]
	for i, challenge := range challenges {
		if scheme, parameters, _ := strings.Cut(challenge, " "); strings.EqualFold(scheme, "Bearer") {
			challenges[i] = scheme + ` error="invalid_token",` + parameters
		}
	}
}

// Renewing returns an authorizer that is created anew after each error. containerd's authorizer remembers a
// token server's error forever, whereas BuildKit's retries.
func Renewing(create func() docker.Authorizer) docker.Authorizer {
	r := &renewing{create: create}
	r.current.Store(new(create()))
	return r
}

type renewing struct {
	create  func() docker.Authorizer
	current atomic.Pointer[docker.Authorizer]
}

func (r *renewing) Authorize(ctx context.Context, request *http.Request) error {
	current := r.current.Load()
	err := (*current).Authorize(ctx, request)
	if err != nil {
		r.current.CompareAndSwap(current, new(r.create()))
	}
	return err
}

func (r *renewing) AddResponses(ctx context.Context, responses []*http.Response) error {
	return (*r.current.Load()).AddResponses(ctx, responses)
}
