package gha

// This file implements the cache service's three calls. Each function makes one attempt, and never retries.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/moby/buildkit/version"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/singleflight"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// entryVersion is the version of all BuildKit's cache entries. A lookup finds only entries with the same version.
var entryVersion = digest.FromString("|go-actionscache-1.0").Encoded()

// client calls the cache service with one token.
type client struct {
	id             digest.Digest
	address, token string
	// The service has separate rate limits for downloads and uploads.
	downloads, uploads limit

	links   syncmap.Map[string, *link] // by the key that was asked for
	lookups singleflight.Group
}

// limit holds back calls for as long as the service has asked after a rate limit error. It does not count calls
// itself, because all jobs of a repository share the rate limit.
type limit struct {
	mu      sync.Mutex
	until   time.Time
	refusal error
}

func (l *limit) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if left := time.Until(l.until); left > 0 {
		return ranges.Delayed(l.refusal, left)
	}
	return nil
}

func (l *limit) note(refusal error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.until, l.refusal = time.Now().Add(max(ranges.DelayOf(refusal), time.Second)), refusal
}

type question struct {
	Key         string   `json:"key"`
	RestoreKeys []string `json:"restore_keys,omitempty"`
	Size        int64    `json:"size_bytes,omitempty"`
	Version     string   `json:"version"`
}

type answer struct {
	OK          bool   `json:"ok"`
	MatchedKey  string `json:"matched_key"`
	DownloadURL string `json:"signed_download_url"`
	UploadURL   string `json:"signed_upload_url"`
	// Message says why OK is false. Msg says why the call itself failed.
	Message string `json:"message"`
	Msg     string `json:"msg"`
	Code    string `json:"code"`
}

func (c *client) call(ctx context.Context, method string, under *limit, asked question) (answered answer, err error) {
	if err := under.check(); err != nil {
		return answered, err
	}
	asked.Version = entryVersion
	body, _ := json.Marshal(asked) // encoding this type cannot fail
	target := c.address + "/twirp/github.actions.results.api.v1.CacheService/" + method
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(body))
	if err != nil {
		return answered, ranges.Refusal(ranges.WithoutURL(err))
	}
	request.Header = http.Header{
		"Authorization": {"Bearer " + c.token}, "Content-Type": {"application/json"}, "User-Agent": {version.UserAgent()},
	}
	response, err := azure.Transport{}.Do(request)
	if err != nil {
		return answered, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	if err != nil {
		return answered, err
	}
	err = json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &answered)
	answered.Message = strings.ReplaceAll(cmp.Or(answered.Message, answered.Msg, answered.Code), c.token, "xxxxx")
	if response.StatusCode >= http.StatusMultipleChoices {
		err = ranges.StatusError(response, answered.Message, false)
	} else if err != nil {
		err = ranges.Refusal(fmt.Errorf("the answer to %s is not the service's: %w", method, err))
	}
	switch response.StatusCode {
	case http.StatusTooManyRequests:
		under.note(err)
	case http.StatusUnauthorized, http.StatusForbidden:
		err = fmt.Errorf("the job's token is refused: %w", err)
	}
	return answered, err
}

// find returns the entry whose key is prefix, or else the latest entry whose key starts with prefix. It returns nil
// if there is none.
func (c *client) find(ctx context.Context, prefix string) (*link, error) {
	answered, err := c.call(ctx, "GetCacheEntryDownloadURL", &c.downloads, question{Key: prefix, RestoreKeys: []string{prefix}})
	if err != nil || !answered.OK {
		return nil, err
	}
	blob, err := azure.AtSignedURL(answered.DownloadURL)
	return &link{key: answered.MatchedKey, blob: blob, found: time.Now()}, err
}

// errTaken means that the key exists. It is also returned if another job has started the entry, even though that job
// may never finish the upload.
var errTaken = errors.New("another job has taken its key")

// reserve creates an entry, and returns the blob to upload its content to.
func (c *client) reserve(ctx context.Context, key string) (azure.Blob, error) {
	answered, err := c.call(ctx, "CreateCacheEntry", &c.uploads, question{Key: key})
	isSaidToExist := !answered.OK && strings.Contains(strings.ToLower(answered.Message), "already exists")
	switch {
	case ranges.StatusOf(err) == http.StatusConflict || isSaidToExist:
		return azure.Blob{}, ranges.Refusal(fmt.Errorf("%w: %w", errTaken, ranges.Status(http.StatusConflict)))
	case err != nil:
		return azure.Blob{}, err
	case !answered.OK:
		return azure.Blob{}, ranges.Refusal(fmt.Errorf("the service takes no new entry: %.200q", answered.Message))
	}
	return azure.AtSignedURL(answered.UploadURL)
}

// commit makes an entry visible.
func (c *client) commit(ctx context.Context, key string, size int64) error {
	// Bypass the upload rate limit, because the service already counted the entry when it was reserved.
	answered, err := c.call(ctx, "FinalizeCacheEntryUpload", &limit{}, question{Key: key, Size: size})
	if err == nil && !answered.OK {
		return ranges.Refusal(fmt.Errorf("the service has not kept the entry: %.200q", answered.Message))
	}
	return err
}
