package integration

import (
	"flag"
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

var fullSize = flag.Bool("full-size", false, "build a 5 GB file and a million entries, and not a hundredth of each")

func TestLargeLayers(t *testing.T) {
	t.Parallel()
	hundredths := 1
	if *fullSize {
		hundredths = 100
	}
	for name, c := range map[string]struct{ make, describe string }{
		"one file": {
			// The block's odd length makes every chunk different.
			fmt.Sprintf("seq 1000000 | head -c 5000001 > /tmp/block && for i in $(seq %d); do cat /tmp/block; done > /large", 10*hundredths),
			"(wc -c < /large; md5sum /large)",
		},
		"entries": {
			fmt.Sprintf("for d in $(seq %d); do mkdir -p /large/$d && cd /large/$d && for f in $(seq 1000); do echo $d/$f > $f; done; done", 10*hundredths),
			"(find /large | sort; for d in /large/*7; do cat $d/*; done)",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			made, describe := "FROM "+s.ref("base")+"\nRUN "+c.make+"\n", `RUN echo "large $(`+" "+c.describe+` | md5sum)"`
			first := s.ours()
			want := regexp.MustCompile(`large [0-9a-f]{32}  -`).FindString(must(first.Build(made+describe, s.cacheFlags(chunked)...))(t).Progress)
			require.NotEmpty(t, want)
			exportPeak := first.PeakMemory()
			require.NoError(t, first.Stop())

			daemon := s.ours()
			build := must(daemon.Build(made+describe+" # again", s.importFlags()...))(t)
			requireLazyHit(t, build, want)
			require.Contains(t, build.Progress, "3 layers mounted lazily")
			child, _ := fuseServer(t, daemon)
			t.Logf("peak memory: %d MiB to export, %d MiB to read; %d descriptors", exportPeak>>20, daemon.PeakMemory()>>20, len(openFiles(child)))
		})
	}
}
