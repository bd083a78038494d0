package fetch

import (
	"os"
	"path/filepath"
	"strings"
)

// CacheUsage looks at the cache under root, which any process may have open. It returns
// a function that gives the bytes on disk of the chunks that came from one blob.
func CacheUsage(root string) func(name string) int64 {
	sizes := map[owner]int64{}
	files, _ := os.ReadDir(filepath.Join(root, cacheFormat)) // a cache that is missing takes no room
	for _, file := range files {
		if info, err := file.Info(); err == nil {
			sizes[ownerOfPack(strings.TrimSuffix(file.Name(), recordsSuffix))] += info.Size()
		}
	}
	return func(name string) int64 { return sizes[ownerOf(name)] }
}
