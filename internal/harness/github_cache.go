package harness

// GitHub's cache service cannot be run. This stands in for the three calls of its second version.

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"time"
)

// GitHubCache keeps the names of the entries, and sends clients to a storage for their contents.
type GitHubCache struct {
	// StorageURL is followed by the name of an entry's blob.
	StorageURL string

	mu      sync.Mutex
	entries []GitHubEntry // the latest last
	blobs   int
}

// GitHubEntry is a key, and the blob that has its content.
type GitHubEntry struct {
	Key, Blob   string
	IsCommitted bool
}

// GitHubAttributes names the service at an address as a cache.
func GitHubAttributes(address string) string {
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"ac":%q,"nbf":1,"exp":%d}`, `[{"Scope":"main","Permission":3}]`, time.Now().Add(time.Hour).Unix())
	return "type=gha,url_v2=http://" + address + ",token=" + encode([]byte(`{"alg":"HS256"}`)) + "." + encode(claims) + ".eA"
}

// Swap replaces the entries, and returns those that there were.
func (c *GitHubCache) Swap(entries []GitHubEntry) (before []GitHubEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, c.entries = c.entries, slices.Clone(entries)
	return before
}

func (c *GitHubCache) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var asked struct {
		Key         string   `json:"key"`
		RestoreKeys []string `json:"restore_keys"`
	}
	if err := json.NewDecoder(r.Body).Decode(&asked); err != nil {
		http.Error(w, `{"code":"malformed"}`, http.StatusBadRequest)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at := slices.IndexFunc(c.entries, func(entry GitHubEntry) bool { return entry.Key == asked.Key })
	switch call := path.Base(r.URL.Path); {
	case call == "CreateCacheEntry" && at >= 0:
		http.Error(w, `{"code":"already_exists","msg":"cache entry with the same key, version, and scope already exists"}`, http.StatusConflict)
	case call == "CreateCacheEntry":
		c.blobs++
		c.entries = append(c.entries, GitHubEntry{Key: asked.Key, Blob: fmt.Sprint("entry-", c.blobs)})
		fmt.Fprintf(w, `{"ok":true,"signed_upload_url":%q}`, c.StorageURL+c.entries[len(c.entries)-1].Blob)
	case call == "FinalizeCacheEntryUpload" && at >= 0:
		c.entries[at].IsCommitted = true
		fmt.Fprintf(w, `{"ok":true,"entry_id":"%d"}`, at)
	case call == "GetCacheEntryDownloadURL":
		entry, ok := c.find(asked.RestoreKeys)
		fmt.Fprintf(w, `{"ok":%t,"matched_key":%q,"signed_download_url":%q}`, ok, entry.Key, c.StorageURL+entry.Blob)
	default:
		http.Error(w, `{"code":"not_found"}`, http.StatusNotFound)
	}
}

func (c *GitHubCache) find(prefixes []string) (GitHubEntry, bool) {
	for _, prefix := range prefixes {
		for _, entry := range slices.Backward(c.entries) {
			if entry.IsCommitted && strings.HasPrefix(entry.Key, prefix) {
				return entry, true
			}
		}
	}
	return GitHubEntry{}, false
}
