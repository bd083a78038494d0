package ranges

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"

	"github.com/containerd/containerd/v2/core/remotes/docker"
)

// Send makes one attempt at a registry request, such as a step of an upload, and returns up to limit bytes of the answer.
// It logs in if it is challenged. Its errors are marked for a [Retry], and never include a URL, which may be signed.
//
// Only the registry itself gets the credentials. As in containerd, an upload that moves to another scheme, host or port
// continues without them.
func Send(host docker.RegistryHost, request *http.Request, limit int64) (*http.Response, []byte, error) {
	var session login
	if IsSameServer(request.URL, &url.URL{Scheme: host.Scheme, Host: host.Host}) {
		session.authorizer = host.Authorizer
	}
	client := *host.Client
	client.CheckRedirect = CheckRedirect
	for {
		attempt := request.Clone(request.Context())
		if err := session.authorize(attempt); err != nil {
			return nil, nil, err
		}
		response, err := client.Do(attempt)
		if lookup, ok := errors.AsType[*net.DNSError](err); ok && lookup.IsNotFound {
			return nil, nil, Refusal(lookup)
		} else if err != nil {
			return nil, nil, WithoutURL(err)
		}
		var body []byte
		if response.StatusCode >= http.StatusMultipleChoices {
			err = statusError(response, false)
		} else {
			body, err = io.ReadAll(io.LimitReader(response.Body, limit))
		}
		_, _ = io.CopyN(io.Discard, response.Body, 64<<10) // drain the body, so that the connection can be reused
		_ = response.Body.Close()

		// A challenge says where to send the password, so it does not count after a redirect.
		isChallenge := response.StatusCode == http.StatusUnauthorized && response.Request.Response == nil
		if !isChallenge || request.Body != nil && request.GetBody == nil {
			return response, body, err
		}
		if err := session.answer(request.Context(), response, err); err != nil {
			return nil, nil, err
		}
		if request.Body != nil {
			if request.Body, err = request.GetBody(); err != nil {
				return nil, nil, err
			}
		}
	}
}
