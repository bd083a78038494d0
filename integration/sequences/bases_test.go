package sequences

// The base images that the generated Dockerfiles start from.

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const (
	gzipBase    = "base-gzip"
	chunkedBase = "base-chunked"
)

// stepScript is the last command of every RUN. The files that it writes depend only on the step's inputs. It prints
// anything that depends on earlier builds, such as a cache mount's content.
//
// Its files get a random modification time. Otherwise two runs within one second would make the same layer, and
// BuildKit's choice of blobs would depend on the clock.
const stepScript = `#!/bin/sh
# usage: step NAME VERSION
echo "ran $1 $2"
if [ -d /cache ]; then
	echo "saw $1 in its cache mount:" $(stat -c %u:%a /cache) $(find /cache -type f | sort) "written by" $(cat /cache/log /cache/older 2>/dev/null)
	echo "$1-$2" >> /cache/log
	rm -rf /cache/by-$1 && mkdir /cache/by-$1 && echo $2 > /cache/by-$1/$2
	if [ -f /cache/newer ]; then mv /cache/newer /cache/older; else echo $1 > /cache/newer; fi
fi
paths=$(find /data /out /bound /copy-* 2>/dev/null | sort)
sum=$({ stat -c '%N %f %u:%g' $paths; cat $paths; } 2>/dev/null | md5sum)
set -e
echo $2 > /tree/many/$1
mkdir /out/$1
cd /out/$1
echo "$1 $2 $sum" > file
ln file hard
ln -s file soft
read -r random < /proc/sys/kernel/random/uuid
touch -h -d @$((0x${random:0:7})) file soft .
`

const applets = "sh cat chmod du echo find ln md5sum mkdir mv rm sort stat touch wc"

// baseLayers names the blobs of the base images.
type baseLayers map[digest.Digest]string

// pushBases pushes the two base images, which share no layer. BuildKit keeps the first blob that it sees for a tar,
// so a shared layer would cause a race when two stages start concurrently.
func pushBases(t *testing.T, registry *harness.Registry) baseLayers {
	path, err := exec.LookPath("busybox")
	require.NoError(t, err)
	busybox, err := os.ReadFile(path)
	require.NoError(t, err)
	lazylayerd, err := host.Path(harness.Lazylayerd)
	require.NoError(t, err)

	names := baseLayers{}
	for _, base := range []string{gzipBase, chunkedBase} {
		require.NoError(t, registry.PushImage(base, ocispec.ImageConfig{Env: []string{"PATH=/bin"}}, programsLayer(base, busybox), dataLayer(base)))
		if ref := registry.Address + "/" + base; base == chunkedBase {
			_, err := harness.Output(exec.Command(lazylayerd, "convert", ref, ref))
			require.NoError(t, err)
		}
		manifest, err := registry.Manifest(base, "latest")
		require.NoError(t, err)
		for i, layer := range manifest.Layers {
			names[layer.Digest] = fmt.Sprintf("blob %d of %s", i, base)
		}
	}
	return names
}

func programsLayer(base string, busybox []byte) []byte {
	entries := []harness.TarEntry{
		harness.Dir("bin", 0o755), harness.File("bin/busybox", 0o755, busybox), harness.File("bin/step", 0o755, []byte(stepScript)),
		harness.Dir("etc", 0o755), harness.File("etc/base", 0o644, []byte(base)), harness.Dir("out", 0o777),
	}
	for applet := range strings.FieldsSeq(applets) {
		entries = append(entries, harness.Symlink("bin/"+applet, "busybox"))
	}
	return harness.Tar(entries...)
}

// dataLayer holds files for steps to change, whichever user they run as. /tree/many is large enough for a bulk copy.
func dataLayer(base string) []byte {
	entries := []harness.TarEntry{
		harness.Dir("data", 0o777), harness.File("data/a", 0o666, []byte(base)), harness.File("data/b", 0o666, harness.Content(1, 20_000)),
		harness.Dir("data/dir", 0o777), harness.File("data/dir/c", 0o640, []byte("c")), harness.Symlink("data/link", "dir/c"),
		harness.Dir("tree", 0o755), harness.Dir("tree/many", 0o777), harness.Symlink("tree/many/link", "0"),
	}
	for i := range 40 {
		entries = append(entries, harness.File(fmt.Sprint("tree/many/", i), 0o666, fmt.Append(nil, base, i)))
	}
	return harness.Tar(entries...)
}
