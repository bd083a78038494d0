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
	// maxChallenges lets BuildKit's authorizer, which drops a token only at the second, log in afresh.
	maxChallenges = 3
	// maxTokenWait is bounded because that authorizer holds a lock meanwhile, which all hosts of a repository share.
	maxTokenWait = 30 * time.Second
)

// tokenStatus finds a token server's answer in an error. Where a build's client asks for the token, only the text comes back.
var tokenStatus = regexp.MustCompile(`unexpected status[^\n]*: ([3-5]\d\d) `)

// login gets one request past the authentication of a registry, and of the hosts that it redirects to. Authorizers
// renew a token only if a 401 names an error, but registries also refuse an old one with a bare 401, or a 403.
type login struct {
	authorizer docker.Authorizer // may be nil
	challenges []*http.Response
	// afterForbidden sends the next request without the token, to get the challenge that a 403 lacks.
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
		if code, _ := strconv.Atoi(match[1]); !IsPassingStatus(code) {
			return Refusal(err)
		}
	}
	return err
}

// answer returns nil if the request is worth making again.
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
		blameToken(response.Header)
	}
	l.challenges = append(l.challenges, response) //nolint:bodyclose // by the caller
	if err := l.authorizer.AddResponses(ctx, l.challenges); err != nil {
		return fmt.Errorf("%w: %w", cmp.Or(l.forbidden, refused), WithoutURL(err))
	}
	return nil
}

func blameToken(header http.Header) {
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

// Renewing returns an authorizer that starts afresh after each error. containerd's keeps the error of a
// token server for ever, where BuildKit's asks again.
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
