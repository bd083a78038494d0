// Package azure reads and writes Azure's block blobs, which hold the caches of both azblob and gha.
//
// A signed URL is a secret, so errors never include one.
package azure

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Blob is one object in Azure's storage. Its methods make one attempt, and never retry.
type Blob struct {
	// Client must have been made with [Options].
	Client *blockblob.Client
	// mayGetNewURL is set if the caller can retry with a newly signed URL.
	mayGetNewURL bool
}

// AtSignedURL returns the blob at a signed URL, without making a request. If a read is refused, the caller should get
// a new URL.
func AtSignedURL(signed string) (Blob, error) {
	if !IsURL(signed) { // the SDK's error would quote it
		return Blob{}, ranges.Refusal(errors.New("its signed URL is not valid"))
	}
	client, err := blockblob.NewClientWithNoCredential(signed, &blockblob.ClientOptions{ClientOptions: Options()})
	return Blob{Client: client, mayGetNewURL: true}, err
}

// IsURL reports whether text is an HTTP or HTTPS URL with a host.
func IsURL(text string) bool {
	parsed, err := url.Parse(text)
	return err == nil && parsed.Host != "" && (parsed.Scheme == "http" || parsed.Scheme == "https")
}

// Open reads a range of the blob.
func (b Blob) Open(ctx context.Context, request ranges.Request) (io.ReadCloser, error) {
	return ranges.OverHTTP(request, func(rangeHeader string) (*http.Response, error) { return b.get(ctx, rangeHeader) })
}

// get returns the raw HTTP response, because the SDK does not check that a response holds the requested range.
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

// ReadDocument reads the whole blob, which must be a manifest or a signature.
func (b Blob) ReadDocument(ctx context.Context, moved func()) (text []byte, etag string, _ error) {
	response, err := b.get(ctx, "")
	if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	text, err = objects.ReadDocument(backend.Watched(response.Body, moved), response.ContentLength)
	return text, response.Header.Get("ETag"), err
}

// Exists reports whether the blob exists. A missing container counts as a missing blob.
func (b Blob) Exists(ctx context.Context) (bool, error) {
	_, err := b.Client.GetProperties(ctx, nil)
	err = Explain(err, b.mayGetNewURL)
	if IsMissing(err) {
		return false, nil
	}
	return err == nil, err
}

// IsMissing reports whether a call failed because the blob or its container does not exist.
func IsMissing(err error) bool { return ranges.StatusOf(err) == http.StatusNotFound }
