package integration

// firstVersion emulates version 1 of GitHub's cache API. GitHub has retired that version, but GitHub Enterprise Server
// still has it. lazylayerd leaves version 1 to stock's backend.

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/lazylayer/lazylayer/internal/harness"
)

type firstVersion struct {
	mu     sync.Mutex
	keys   []string // by ID
	stored map[string][]byte
}

func startFirstVersion(s *scene) testCache {
	v := &firstVersion{stored: map[string][]byte{}}
	server := httptest.NewServer(v)
	s.Cleanup(server.Close)
	attributes := "type=gha,url=" + server.URL + ",token=" + harness.GitHubToken(time.Now().Add(time.Hour), harness.GitHubMain)
	return testCache{attributes, attributes, func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		delete(v.stored, slices.MaxFunc(slices.Collect(maps.Keys(v.stored)), func(a, b string) int { return len(v.stored[a]) - len(v.stored[b]) }))
	}}
}

func (v *firstVersion) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if content := v.answer(w, r); content != nil { // a slow reader must not hold the lock
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	}
}

func (v *firstVersion) answer(w http.ResponseWriter, r *http.Request) (content []byte) {
	body, _ := io.ReadAll(r.Body)
	path := strings.TrimPrefix(r.URL.Path, "/_apis/artifactcache/")
	id, _ := strconv.Atoi(strings.TrimPrefix(strings.TrimPrefix(path, "caches/"), "/download/"))
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case path == "cache":
		for i, key := range slices.Backward(v.keys) {
			if strings.HasPrefix(key, r.URL.Query().Get("keys")) && v.stored[key] != nil {
				fmt.Fprintf(w, `{"cacheKey":%q,"archiveLocation":"http://%s/download/%d"}`, key, r.Host, i+1)
				return nil
			}
		}
		w.WriteHeader(http.StatusNoContent)
	case path == "caches":
		var reservation struct{ Key string }
		_ = json.Unmarshal(body, &reservation)
		v.keys = append(v.keys, reservation.Key)
		fmt.Fprintf(w, `{"cacheID":%d}`, len(v.keys))
	case r.Method == http.MethodPatch:
		v.stored[v.keys[id-1]] = body
	case r.Method == http.MethodGet:
		return v.stored[v.keys[id-1]]
	}
	return nil
}
