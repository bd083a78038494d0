package builds

import "fmt"

// CacheName returns a cache's name for messages. It uses no attribute that could hold a secret.
func CacheName(cacheType string, attributes map[string]string) string {
	for _, key := range []string{"ref", "src", "name", "scope", "bucket", "container"} {
		if value := attributes[key]; value != "" {
			return fmt.Sprintf("%s cache %.200q", cacheType, value)
		}
	}
	return "the " + cacheType + " cache"
}
