package fetch

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/auth"
)

// maxChallenges lets BuildKit's authorizer, which drops a token only at the second, log in afresh.
const maxChallenges = 3

// login gets one request past a registry's authentication. Authorizers renew a token
// only if a 401 names an error, but registries also refuse an old one with a bare 401, or a 403.
type login struct {
	authorizer docker.Authorizer // may be nil
	challenges []*http.Response
	sentToken  bool
	// afterForbidden sends the next request without the token, to get the challenge that a 403 lacks.
	afterForbidden bool
	forbidden      error
}

func (l *login) authorize(ctx context.Context, request *http.Request) error {
	if l.authorizer == nil || l.afterForbidden {
		return nil
	}
	if err := l.authorizer.Authorize(ctx, request); err != nil {
		return fmt.Errorf("authorizing: %w", withoutURL(err))
	}
	l.sentToken = strings.HasPrefix(request.Header.Get("Authorization"), "Bearer ")
	return nil
}

// answer returns nil if the request is worth making again.
func (l *login) answer(ctx context.Context, response *http.Response, refusal error) error {
	wasAnonymous := l.afterForbidden
	l.afterForbidden = false
	switch code := response.StatusCode; {
	case l.authorizer == nil || len(l.challenges) == maxChallenges:
		return refusal
	case code == http.StatusForbidden && l.sentToken && !wasAnonymous:
		l.afterForbidden, l.forbidden = true, refusal
		return nil
	case code != http.StatusUnauthorized:
		return refusal
	}
	if l.sentToken {
		blameToken(response.Header)
	}
	l.challenges = append(l.challenges, response) //nolint:bodyclose // by the caller
	if err := l.authorizer.AddResponses(ctx, l.challenges); err != nil {
		return fmt.Errorf("%w: %w", cmp.Or(l.forbidden, refusal), withoutURL(err))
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
