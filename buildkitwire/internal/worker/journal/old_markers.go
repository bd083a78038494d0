package journal

// Earlier releases had two kinds of marker file in place of the journal. Their state directories may still have them.

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/continuity"

	"github.com/lazylayer/lazylayer/internal/util/disk"
)

const (
	// databaseMarker holds the ID of the boot in which the databases were unsynced.
	databaseMarker = "unsynced"
	// snapshotMarker is followed by a boot ID, a dot, and the number of the first unsynced snapshot.
	snapshotMarker = "unsynced-snapshots."
)

func convertDatabaseMarker(dir string) error {
	marker := filepath.Join(dir, databaseMarker)
	boot, err := os.ReadFile(marker)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	text := fmt.Appendf(nil, "%s %s\n%s\n", bootLine, strings.TrimSpace(string(boot)), databasesLine)
	if err := errors.Join(continuity.AtomicWriteFile(filepath.Join(dir, fileName), text, 0o600), disk.Sync(dir)); err != nil {
		return err
	}
	return errors.Join(os.Remove(marker), disk.Sync(dir))
}

// ClearSnapshotMarkers removes the snapshot markers in dir. For one from another boot, it first calls drop with the
// number of the first snapshot that may be torn.
func ClearSnapshotMarkers(dir string, drop func(first uint64) error) error {
	names, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		rest, isMarker := strings.CutPrefix(name.Name(), snapshotMarker)
		if !isMarker {
			continue
		}
		if boot, number, _ := strings.Cut(rest, "."); !isThisBoot(boot) {
			first, _ := strconv.ParseUint(number, 10, 64) // 0 on error, which covers all snapshots
			if err := drop(first); err != nil {
				return err
			}
		}
		if err := disk.SyncFilesystem(dir); err != nil {
			return err
		}
		if err := errors.Join(os.Remove(filepath.Join(dir, name.Name())), disk.Sync(dir)); err != nil {
			return err
		}
	}
	return nil
}
