package daemon

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"
)

const (
	cacheSizeName = "chunk-cache-size"
	// minCacheSize also catches a number whose unit was left out.
	minCacheSize = 8 << 20
)

func cacheSizeFlag() cli.Flag {
	return &cli.StringFlag{
		Name: cacheSizeName, Sources: cli.EnvVars("LAZYLAYER_CHUNK_CACHE_SIZE"),
		Usage: "keep at most `SIZE` of fetched chunks, such as 2GiB (default: a tenth of the filesystem, and 10GiB at most)",
	}
}

// cacheSizeOf returns zero for the default.
func cacheSizeOf(command *cli.Command) (int64, error) {
	text := strings.TrimSpace(command.String(cacheSizeName))
	if text == "" {
		return 0, nil
	}
	size, err := units.RAMInBytes(text)
	if err != nil || size < minCacheSize {
		return 0, cli.Exit(fmt.Sprintf("--%s: %q is not a size of %s or more, such as 2GiB", cacheSizeName, text, units.BytesSize(minCacheSize)), exitUsage)
	}
	return size, nil
}
