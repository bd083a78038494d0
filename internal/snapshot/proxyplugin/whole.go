package proxyplugin

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/hashicorp/golang-lru/v2/expirable"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// wholeBlobs holds those whose registry will not serve ranges. Their files have no name,
// and one that is dropped is closed by the collector, after its last reader.
type wholeBlobs struct {
	dir       string
	files     *expirable.LRU[digest.Digest, *os.File]
	downloads flightcontrol.Group[*os.File]
}

func newWholeBlobs(dir string) *wholeBlobs {
	const maxFiles, lifetime = 128, time.Hour
	return &wholeBlobs{dir: dir, files: expirable.NewLRU[digest.Digest, *os.File](maxFiles, nil, lifetime)}
}

// downloadWhole is shared by all who want the blob meanwhile.
func (o *origins) downloadWhole(ctx context.Context, blob digest.Digest, size int64, why error) (*os.File, error) {
	return o.whole.downloads.Do(ctx, blob.String(), func(ctx context.Context) (*os.File, error) {
		if file, ok := o.whole.files.Get(blob); ok {
			return file, nil
		}
		file, err := scratch.File(o.whole.dir)
		if err != nil {
			return nil, err
		}
		if err := o.Download(ctx, blob, size, file); err != nil {
			return nil, errors.Join(err, file.Close())
		}
		o.whole.files.Add(blob, file)
		o.table.DownloadedWhole(blob, why)
		logrus.Warnf("layer %s was downloaded whole: %v", blob, why)
		return file, nil
	})
}
