package integration

import (
	"bytes"
	"encoding/base64"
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
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Neither GitHub's cache service nor Azure's storage can be run, so these tests
// have stand-ins for the few calls that BuildKit's own backends make.

type objects map[string][]byte

func serveObjects(t *testing.T, handle func(objects, http.ResponseWriter, *http.Request, []byte)) (url string, stored objects) {
	var mu sync.Mutex
	stored = objects{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		recorded := httptest.NewRecorder() // so that a slow reader does not hold the lock
		mu.Lock()
		handle(stored, recorded, r, body)
		mu.Unlock()
		maps.Copy(w.Header(), recorded.Header())
		w.WriteHeader(recorded.Code)
		_, _ = recorded.Body.WriteTo(w)
	}))
	t.Cleanup(server.Close)
	return server.URL, stored
}

func azureStandIn(t *testing.T) (attributes string, stored objects) {
	url, stored := serveObjects(t, func(stored objects, w http.ResponseWriter, r *http.Request, body []byte) {
		switch blob, exists := stored[r.URL.Path]; {
		case r.URL.Query().Get("restype") == "container":
		case r.Method == http.MethodPut:
			stored[r.URL.Path] = body
			w.WriteHeader(http.StatusCreated)
		case exists:
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blob))
		default:
			w.Header().Set("X-Ms-Error-Code", "BlobNotFound")
			w.WriteHeader(http.StatusNotFound)
		}
	})
	return "type=azblob,account_name=test,secret_access_key=dGVzdA==,account_url=" + url, stored
}

func githubStandIn(t *testing.T) (attributes string, stored objects) {
	var keys []string // by ID
	url, stored := serveObjects(t, func(stored objects, w http.ResponseWriter, r *http.Request, body []byte) {
		path := strings.TrimPrefix(r.URL.Path, "/_apis/artifactcache/")
		id, _ := strconv.Atoi(strings.TrimPrefix(strings.TrimPrefix(path, "caches/"), "/download/"))
		switch {
		case path == "cache":
			for i, key := range slices.Backward(keys) {
				if strings.HasPrefix(key, r.URL.Query().Get("keys")) && stored[key] != nil {
					fmt.Fprintf(w, `{"cacheKey":%q,"archiveLocation":"http://%s/download/%d"}`, key, r.Host, i+1)
					return
				}
			}
			w.WriteHeader(http.StatusNoContent)
		case path == "caches":
			var reservation struct{ Key string }
			_ = json.Unmarshal(body, &reservation)
			keys = append(keys, reservation.Key)
			fmt.Fprintf(w, `{"cacheID":%d}`, len(keys))
		case r.Method == http.MethodPatch:
			stored[keys[id-1]] = body
		case r.Method == http.MethodGet:
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(stored[keys[id-1]]))
		}
	})
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"ac":%q,"nbf":1,"exp":%d}`, `[{"Scope":"main","Permission":3}]`, time.Now().Add(time.Hour).Unix())
	return "type=gha,url=" + url + ",token=" + encode([]byte(`{"alg":"HS256"}`)) + "." + encode(claims) + ".eA", stored
}

func TestHostedBackendsKeepWorking(t *testing.T) {
	t.Parallel()
	for name, standIn := range map[string]func(*testing.T) (string, objects){"gha": githubStandIn, "azblob": azureStandIn} {
		for _, compression := range []string{"gzip", "zstd:chunked"} {
			t.Run(name+" "+compression, func(t *testing.T) {
				s := newScene(t)
				cache, stored := standIn(t)
				stamp := stampOf(t, s.build(s.ours(), "", "--export-cache", cache+",mode=max,compression="+compression))
				indexed := slices.DeleteFunc(slices.Collect(maps.Values(stored)), func(blob []byte) bool { return !bytes.HasSuffix(blob, []byte("GnUlInUx")) })
				require.Len(t, indexed, map[string]int{"zstd:chunked": 4}[compression])
				require.True(t, s.build(s.ours(), printStamp, append(pushTo(s.ref("app"), "oci-mediatypes=true"), "--import-cache", cache)...).Printed(stamp))
				require.Equal(t, s.layersOf("base"), s.layersOf("app")[:2])
			})
		}
	}
}
