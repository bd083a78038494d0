package harness

// GitHub's cache service cannot be self-hosted, so this file emulates the three calls of its version 2 API.
// The fields match those of GitHub's client and BuildKit's client, and the limits are the ones that GitHub documents.

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

// GitHubRules are the service's limits.
type GitHubRules struct {
	URLLifetime time.Duration
	// Uploads and Downloads limit how many entries may be created and looked up in each Window.
	Uploads, Downloads int
	Window             time.Duration
	// Capacity is the size limit in bytes. Above the limit, the least recently used entries are evicted.
	Capacity int64
}

// RealGitHubRules are the limits of the real service.
var RealGitHubRules = GitHubRules{URLLifetime: 10 * time.Minute, Uploads: 200, Downloads: 1500, Window: time.Minute, Capacity: 10 << 30}

// GitHubStorage stores the contents of the cache entries.
type GitHubStorage interface {
	SignedURL(blob string, mayWrite bool, expiry time.Time) (string, error)
	Size(blob string) (int64, error)
	Remove(blob string) error
}

// GitHubCache emulates the cache service of one repository.
// It tracks the entries, and gives clients URLs in a GitHubStorage for the contents.
type GitHubCache struct {
	storage GitHubStorage

	mu                 sync.Mutex
	rules              GitHubRules
	entries            []GitHubEntry // oldest first
	uploads, downloads window
	calls              GitHubCalls
}

// GitHubEntry maps a cache key to the blob that holds the entry's content.
type GitHubEntry struct {
	Scope, Key, Version, Blob string
	Size                      int64
	IsCommitted               bool
	Used                      time.Time
}

// GitHubCalls counts the calls that were answered, and those that were throttled.
type GitHubCalls struct{ Uploads, Downloads, Throttled int }

// NewGitHubCache returns an empty cache with the real service's limits.
func NewGitHubCache(storage GitHubStorage) *GitHubCache {
	return &GitHubCache{storage: storage, rules: RealGitHubRules}
}

// ChangeRules changes the limits for all later calls, and resets the rate limit windows.
func (c *GitHubCache) ChangeRules(change func(*GitHubRules)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.rules)
	c.uploads, c.downloads = window{}, window{}
}

// UseUpLimits simulates other jobs of the repository using up the rate limits.
// The next upload and the next download each find their window full.
func (c *GitHubCache) UseUpLimits() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.uploads, c.downloads = window{carriedOver: c.rules.Uploads}, window{carriedOver: c.rules.Downloads}
}

// Entries returns the cache entries, oldest first.
func (c *GitHubCache) Entries() []GitHubEntry {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.entries)
}

// SetEntries replaces the list of entries. It does not change the storage.
func (c *GitHubCache) SetEntries(entries []GitHubEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = slices.Clone(entries)
}

// TakeCalls returns the call counts and resets them.
func (c *GitHubCache) TakeCalls() (calls GitHubCalls) {
	c.mu.Lock()
	defer c.mu.Unlock()
	calls, c.calls = c.calls, GitHubCalls{}
	return calls
}

// Evict removes an entry and its content.
func (c *GitHubCache) Evict(entry GitHubEntry) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.evict(entry)
}

func (c *GitHubCache) evict(entry GitHubEntry) error {
	c.entries = slices.DeleteFunc(c.entries, func(other GitHubEntry) bool { return other.Blob == entry.Blob })
	return c.storage.Remove(entry.Blob)
}

type gitHubQuestion struct {
	Key         string      `json:"key"`
	Version     string      `json:"version"`
	RestoreKeys []string    `json:"restore_keys"`
	Size        json.Number `json:"size_bytes"` // GitHub's client sends this number as a string
}

type gitHubAnswer struct {
	OK          bool   `json:"ok"`
	UploadURL   string `json:"signed_upload_url,omitempty"`
	DownloadURL string `json:"signed_download_url,omitempty"`
	MatchedKey  string `json:"matched_key,omitempty"`
	EntryID     string `json:"entry_id,omitempty"`
	Message     string `json:"message,omitempty"`
}

// twirpError is an error response in Twirp, the service's protocol.
type twirpError struct {
	Code       string `json:"code"`
	Msg        string `json:"msg"`
	status     int
	retryAfter time.Duration
}

func (c *GitHubCache) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	answer, failure := c.answer(r)
	if failure == nil {
		_ = json.NewEncoder(w).Encode(answer)
		return
	}
	if failure.retryAfter > 0 {
		w.Header().Set("Retry-After", fmt.Sprint(math.Ceil(failure.retryAfter.Seconds())))
	}
	w.WriteHeader(failure.status)
	_ = json.NewEncoder(w).Encode(failure)
}

func (c *GitHubCache) answer(r *http.Request) (none gitHubAnswer, _ *twirpError) {
	call, ok := map[string]func(gitHubQuestion, []GitHubScope) (gitHubAnswer, *twirpError){
		"CreateCacheEntry": c.create, "FinalizeCacheEntryUpload": c.finalize, "GetCacheEntryDownloadURL": c.lookUp,
	}[strings.TrimPrefix(r.URL.Path, "/twirp/github.actions.results.api.v1.CacheService/")]
	if !ok || r.Method != http.MethodPost || r.Header.Get("Content-Type") != "application/json" {
		return none, &twirpError{Code: "bad_route", Msg: "no such call", status: http.StatusNotFound}
	}
	scopes, err := scopesOf(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	if err != nil {
		return none, &twirpError{Code: "unauthenticated", Msg: err.Error(), status: http.StatusUnauthorized}
	}
	var asked gitHubQuestion
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&asked); err != nil || asked.Key == "" || len(asked.Key) > 512 || strings.Contains(asked.Key, ",") || asked.Version == "" {
		return none, &twirpError{Code: "invalid_argument", Msg: "the request is not valid", status: http.StatusBadRequest}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return call(asked, scopes)
}

// window counts the calls against one rate limit.
type window struct {
	end   time.Time
	calls int
	// carriedOver is the number of calls that the next window starts with.
	carriedOver int
}

func (c *GitHubCache) admit(w *window, limit int, answered *int) *twirpError {
	if time.Now().After(w.end) {
		*w = window{end: time.Now().Add(c.rules.Window), calls: w.carriedOver}
	}
	if w.calls++; w.calls > limit {
		c.calls.Throttled++
		return &twirpError{Code: "resource_exhausted", Msg: "rate limit exceeded", status: http.StatusTooManyRequests, retryAfter: time.Until(w.end)}
	}
	*answered++
	return nil
}

// own returns the scope that the token may write to, and the position of the requested entry in that scope, or -1.
func (c *GitHubCache) own(asked gitHubQuestion, scopes []GitHubScope) (scope string, at int) {
	for _, s := range scopes {
		if s.Permission&GitHubWrite != 0 {
			scope = s.Scope
		}
	}
	return scope, slices.IndexFunc(c.entries, func(e GitHubEntry) bool { return e.Scope == scope && e.Key == asked.Key && e.Version == asked.Version })
}

func (c *GitHubCache) create(asked gitHubQuestion, scopes []GitHubScope) (none gitHubAnswer, _ *twirpError) {
	if failure := c.admit(&c.uploads, c.rules.Uploads, &c.calls.Uploads); failure != nil {
		return none, failure
	}
	scope, at := c.own(asked, scopes)
	if scope == "" {
		return gitHubAnswer{Message: "cache write denied: token has no writable scopes"}, nil
	} else if at >= 0 {
		return none, &twirpError{Code: "already_exists", Msg: "cache entry with the same key, version, and scope already exists", status: http.StatusConflict}
	}
	entry := GitHubEntry{Scope: scope, Key: asked.Key, Version: asked.Version, Blob: rand.Text()}
	c.entries = append(c.entries, entry)
	url, err := c.storage.SignedURL(entry.Blob, true, time.Now().Add(time.Hour))
	return gitHubAnswer{OK: true, UploadURL: url}, internalError(err)
}

func (c *GitHubCache) finalize(asked gitHubQuestion, scopes []GitHubScope) (none gitHubAnswer, _ *twirpError) {
	_, at := c.own(asked, scopes)
	if at < 0 || c.entries[at].IsCommitted {
		return none, &twirpError{Code: "not_found", Msg: "no such upload", status: http.StatusNotFound}
	}
	entry := c.entries[at]
	size, err := c.storage.Size(entry.Blob)
	if claimed, _ := asked.Size.Int64(); err != nil || claimed != size {
		return gitHubAnswer{Message: fmt.Sprintf("the upload has %d bytes, and not %d: %v", size, claimed, err)}, nil
	}
	entry.Size, entry.IsCommitted, entry.Used = size, true, time.Now()
	c.entries[at] = entry
	return gitHubAnswer{OK: true, EntryID: fmt.Sprint(at + 1)}, internalError(c.keepCapacity())
}

func (c *GitHubCache) keepCapacity() error {
	stored := slices.DeleteFunc(slices.Clone(c.entries), func(e GitHubEntry) bool { return !e.IsCommitted })
	slices.SortFunc(stored, func(a, b GitHubEntry) int { return b.Used.Compare(a.Used) })
	var total int64
	for _, entry := range stored {
		if total += entry.Size; total > c.rules.Capacity {
			if err := c.evict(entry); err != nil {
				return err
			}
		}
	}
	return nil
}

// lookUp searches the scopes in order.
// In each scope it looks for the exact key first, and then for the latest entry that starts with each restore key.
func (c *GitHubCache) lookUp(asked gitHubQuestion, scopes []GitHubScope) (none gitHubAnswer, _ *twirpError) {
	if failure := c.admit(&c.downloads, c.rules.Downloads, &c.calls.Downloads); failure != nil {
		return none, failure
	}
	for _, scope := range scopes {
		for round, prefix := range append([]string{asked.Key}, asked.RestoreKeys...) {
			for i, e := range slices.Backward(c.entries) {
				isVisible := e.IsCommitted && e.Scope == scope.Scope && scope.Permission&GitHubRead != 0 && e.Version == asked.Version
				if isVisible && (e.Key == prefix || round > 0 && strings.HasPrefix(e.Key, prefix)) {
					c.entries[i].Used = time.Now()
					url, err := c.storage.SignedURL(e.Blob, false, time.Now().Add(c.rules.URLLifetime))
					return gitHubAnswer{OK: true, MatchedKey: e.Key, DownloadURL: url}, internalError(err)
				}
			}
		}
	}
	return none, nil
}

func internalError(err error) *twirpError {
	if err == nil {
		return nil
	}
	return &twirpError{Code: "internal", Msg: err.Error(), status: http.StatusInternalServerError}
}
