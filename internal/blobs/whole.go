package blobs

import (
	"context"
	"errors"
	"io"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// refusesRanges reports whether a range failed with an error that means the whole blob should be downloaded instead.
func refusesRanges(err error) bool {
	return errors.Is(err, ranges.ErrNoRanges) || errors.Is(err, ranges.ErrThrottled)
}

// orWhole reads from ranged. If that does not serve ranges or throttles them, orWhole downloads the whole blob first.
func (r *Reader) orWhole(from remote, ranged fetch.Source) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		body, refusal := ranged.ReadRange(ctx, offset, length)
		if !refusesRanges(refusal) {
			return body, refusal
		}
		err := r.downloadWhole(ctx, from, refusal)
		// If the blob cannot be stored, a source without ranges can still be read from the start of the blob.
		canReadFromStart := errors.Is(refusal, ranges.ErrNoRanges) && layer.FaultOf(err) != layer.Unavailable
		if err != nil && !canReadFromStart {
			return nil, err
		}
		return r.plain(from).ReadRange(ctx, offset, length)
	}
}

// downloadWhole downloads the blob, from which all ranges are then served. Concurrent callers share one download.
func (r *Reader) downloadWhole(ctx context.Context, from remote, why error) error {
	blob := from.desc.Digest
	_, err := r.wholes.Do(ctx, blob.String(), func(ctx context.Context) (none struct{}, err error) {
		if r.isOnThisMachine(ctx, blob) {
			return none, nil
		}
		source, size := r.plain(from), from.desc.Size
		if r.store != nil {
			err = Downloader{r}.storeFrom(ctx, from.desc, source, io.Discard)
		} else {
			err = r.files.fill(from.desc, func(file io.Writer) error { return copyRange(ctx, file, source, 0, size) })
		}
		if err == nil {
			r.options.Costs.DownloadedWhole(blob, why)
			logrus.Warnf("layer %s was downloaded whole: %v", blob, why)
		}
		return none, err
	})
	return err
}
