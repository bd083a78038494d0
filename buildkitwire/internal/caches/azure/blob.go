// Package azure reads and writes Azure's block blobs, which hold the caches of both azblob and gha.
//
// A signed URL is a secret, so no error has one.
package azure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Blob is one object. Each of its reads is one attempt.
type Blob struct {
	// Client must have been made with [Options].
	Client *blockblob.Client
	// mayGetNewURL is set if another attempt can come with a new signature.
	mayGetNewURL bool
}

// AtSignedURL makes no request. After a read that is refused, the caller is to get a new URL.
func AtSignedURL(signed string) (Blob, error) {
	if !IsURL(signed) { // the SDK's error would quote it
		return Blob{}, ranges.Refusal(errors.New("its signed URL is not valid"))
	}
	client, err := blockblob.NewClientWithNoCredential(signed, &blockblob.ClientOptions{ClientOptions: Options()})
	return Blob{Client: client, mayGetNewURL: true}, err
}

// IsURL reports whether a request can go there.
func IsURL(text string) bool {
	parsed, err := url.Parse(text)
	return err == nil && parsed.Host != "" && (parsed.Scheme == "http" || parsed.Scheme == "https")
}

// Open returns a range.
func (b Blob) Open(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
	return ranges.OverHTTP(request, func(rangeHeader string) (*http.Response, error) { return b.get(ctx, rangeHeader) })
}

// get returns the response as it came, since the SDK takes any answer for the range that was asked for.
func (b Blob) get(ctx context.Context, rangeHeader string) (response *http.Response, err error) {
	ctx = policy.WithCaptureResponse(context.WithValue(ctx, rangeKey{}, rangeHeader), &response)
	if _, err := b.Client.DownloadStream(ctx, nil); err != nil {
		if response != nil {
			_ = response.Body.Close()
		}
		return nil, Explain(err, b.mayGetNewURL)
	}
	return response, nil
}

// ReadAll refuses a blob of more than limit bytes.
func (b Blob) ReadAll(ctx context.Context, limit int64, moved func()) ([]byte, error) {
	response, err := b.get(ctx, "")
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	var text []byte
	if response.ContentLength <= limit {
		text, err = io.ReadAll(io.LimitReader(watchedReader{response.Body, moved}, limit+1))
	}
	if max(response.ContentLength, int64(len(text))) > limit {
		return nil, ranges.Refusal(fmt.Errorf("it is larger than the limit of %d bytes", limit))
	}
	return text, err
}

// Exists is false too if its container does not.
func (b Blob) Exists(ctx context.Context) (bool, error) {
	_, err := b.Client.GetProperties(ctx, nil)
	if err = Explain(err, b.mayGetNewURL); IsMissing(err) {
		return false, nil
	}
	return err == nil, err
}

// IsMissing reports whether a call has failed for want of the blob or its container.
func IsMissing(err error) bool { return ranges.StatusOf(err) == http.StatusNotFound }

type watchedReader struct {
	io.Reader
	moved func()
}

func (r watchedReader) Read(dest []byte) (int, error) {
	defer r.moved()
	return r.Reader.Read(dest)
}
