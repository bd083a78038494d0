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

// maxAnswerSize limits the size of a response that does not carry blob data.
const maxAnswerSize = 64 << 10

var client = &http.Client{Transport: newTransport(), CheckRedirect: ranges.CheckRedirect}

func newTransport() *http.Transport {
	t := http.DefaultTransport.(*http.Transport).Clone()
	t.MaxIdleConnsPerHost = 64
	t.DisableCompression = true // compression would change the meaning of range offsets
	// Detect dead connections with pings, so that a retry does not reuse the connection that has just stalled.
	t.HTTP2 = &http.HTTP2Config{SendPingTimeout: 5 * time.Second, PingTimeout: 5 * time.Second}
	return t
}

// Transport sends requests through the daemon's connection pool. It limits the size of every response except blob
// data.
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

// Options returns the SDK's client options. They turn off the SDK's retries, because the caller retries.
func Options() azcore.ClientOptions {
	return azcore.ClientOptions{
		Transport: Transport{}, Retry: policy.RetryOptions{MaxRetries: -1}, PerCallPolicies: []policy.Policy{rangePolicy{}},
	}
}

type rangeKey struct{}

// rangePolicy sets the standard Range header before the request is signed. The SDK sends only Azure's own range
// header, which self-hosted replacements for GitHub's cache may not support.
type rangePolicy struct{}

func (rangePolicy) Do(request *policy.Request) (*http.Response, error) {
	if wanted, _ := request.Raw().Context().Value(rangeKey{}).(string); wanted != "" {
		request.Raw().Header.Set("Range", wanted)
	}
	return request.Next()
}

// Explain turns an SDK error into one line, and marks the error as permanent if a retry would fail in the same way.
func Explain(err error, mayGetNewURL bool) error {
	if answer, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return ranges.StatusError(answer.RawResponse, answer.ErrorCode, mayGetNewURL)
	}
	if errors.As(err, new(interface{ NonRetriable() })) { // for example, missing credentials
		return ranges.Refusal(err)
	}
	return err
}
