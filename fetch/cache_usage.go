package fetch

import (
	"os"
	"path/filepath"
	"strings"
)

// CacheUsage measures the cache under root, which any process may have open. It returns a function that gives
// the disk space, in bytes, of the chunks that came from one blob.
func CacheUsage(root string) func(name string) int64 {
	sizes := map[owner]int64{}
	files, _ := os.ReadDir(filepath.Join(root, cacheFormat)) // a missing cache uses no space
	for _, file := range files {
		if info, err := file.Info(); err == nil {
			sizes[ownerOfPack(strings.TrimSuffix(file.Name(), recordsSuffix))] += info.Size()
		}
	}
	return func(name string) int64 { return sizes[ownerOf(name)] }
}
