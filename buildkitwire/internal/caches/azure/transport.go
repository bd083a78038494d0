package azure

import (
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// maxAnswerSize bounds a response that has no blob in it.
const maxAnswerSize = 64 << 10

var client = &http.Client{Transport: newTransport(), CheckRedirect: checkRedirect}

func newTransport() *http.Transport {
	t := http.DefaultTransport.(*http.Transport).Clone()
	t.MaxIdleConnsPerHost = 64
	t.DisableCompression = true // offsets would mean something else
	// A retry must not go down the connection that has just stalled.
	t.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second}
	return t
}

// checkRedirect keeps credentials from other hosts. net/http would pass them on to subdomains and other ports.
func checkRedirect(next *http.Request, previous []*http.Request) error {
	if first := previous[0].URL; next.URL.Host != first.Host || next.URL.Scheme != first.Scheme {
		next.Header.Del("Authorization")
	}
	return ranges.CheckRedirect(next, previous)
}

// Transport is the daemon's pool of connections. Only a blob's bytes are read without a limit.
type Transport struct{}

// Do implements policy.Transporter.
func (Transport) Do(request *http.Request) (*http.Response, error) {
	response, err := client.Do(request)
	if err != nil {
		return nil, ranges.WithoutURL(err)
	}
	if request.Method != http.MethodGet || response.StatusCode >= http.StatusMultipleChoices {
		response.Body = struct {
			io.Reader
			io.Closer
		}{io.LimitReader(response.Body, maxAnswerSize), response.Body}
	}
	return response, nil
}

// Options leave retries to the caller.
func Options() azcore.ClientOptions {
	return azcore.ClientOptions{Transport: Transport{}, Retry: policy.RetryOptions{MaxRetries: -1}, PerCallPolicies: []policy.Policy{rangePolicy{}}}
}

type rangeKey struct{}

// rangePolicy sets the standard header before the request is signed. The SDK has only
// Azure's own, which the servers that people run in place of GitHub's may not know.
type rangePolicy struct{}

func (rangePolicy) Do(request *policy.Request) (*http.Response, error) {
	if wanted, _ := request.Raw().Context().Value(rangeKey{}).(string); wanted != "" {
		request.Raw().Header.Set("Range", wanted)
	}
	return request.Next()
}

// Explain makes one line of an error of the SDK, and marks those that another attempt would meet again.
func Explain(err error, mayGetNewURL bool) error {
	if answer, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return ranges.StatusError(answer.RawResponse, answer.ErrorCode, mayGetNewURL)
	}
	if errors.As(err, new(interface{ NonRetriable() })) { // such as credentials that are missing
		return ranges.Refusal(err)
	}
	return err
}
