package explain

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"

	"github.com/lazylayer/lazylayer/internal/steplist"
)

// maxNamed bounds each list of names in a line.
const maxNamed = 5

// changedFiles words how an input's files differ from the cache's. The caller knows that they do.
func (in *input) changedFiles(ctx context.Context, old *steplist.Files) string {
	start := "files that it " + in.verb() + " have changed"
	if old == nil {
		return start + "; the cache does not record which"
	}
	files, err := in.list(ctx)
	if err != nil {
		return fmt.Sprintf("%s; cannot tell which: %.200q", start, err.Error())
	}
	difference := old.Compare(files)
	var named []string
	for _, change := range difference.Changes[:min(len(difference.Changes), maxNamed)] {
		named = append(named, fmt.Sprintf("%.200q%s", change.Path, in.howChanged(ctx, change)))
	}
	switch more := len(difference.Changes) - len(named); {
	case difference.IsPartial && len(named) == 0:
		return "many " + start
	case difference.IsPartial:
		return "many " + start + ", among them " + strings.Join(named, ", ")
	case more > 0:
		named = append(named, fmt.Sprintf("%d more", more))
	}
	named = append(named, removals(difference.Removed)...)
	if len(named) == 0 {
		return start + "; cannot tell which"
	}
	return start + ": " + strings.Join(named, ", ")
}

func (in *input) verb() string {
	if in.user.kind == steplist.Run {
		return "mounts"
	}
	return "copies"
}

// howChanged returns a remark in parentheses, or "" if nothing is known about the old file.
func (in *input) howChanged(ctx context.Context, change steplist.Change) string {
	oldType, newType := change.OldMode&syscall.S_IFMT, change.Mode&syscall.S_IFMT
	modes := fmt.Sprintf("%04o to %04o", change.OldMode&^syscall.S_IFMT, change.Mode&^syscall.S_IFMT)
	switch {
	case change.IsNew:
		return " (new)"
	case change.OldMode == 0:
		return ""
	case change.OldMode == change.Mode:
		return " (content)"
	case oldType != newType:
		return " (type)"
	case newType != syscall.S_IFREG:
		return " (only its mode, " + modes + ")"
	}
	// BuildKit's checksum covers both the mode and the content. To separate them, hash the file with its old mode.
	var asNow, asBefore string
	err := in.withRoot(ctx, func(root string) (err error) {
		asBefore, err = checksumWithMode(root, change.Path, change.OldMode)
		if err == nil && !change.HadChecksum(asBefore) {
			asNow, err = checksumWithMode(root, change.Path, change.Mode)
		}
		return err
	})
	switch {
	case err == nil && change.HadChecksum(asBefore):
		return " (only its mode, " + modes + ")"
	case err == nil && asNow == change.Checksum:
		return " (content, and mode " + modes + ")"
	default: // our checksum is not BuildKit's, so it says nothing about the content
		return " (mode " + modes + ")"
	}
}

// removals can name only directories, because the cache holds no file names.
func removals(counts map[string]int) (named []string) {
	elsewhere := counts[""]
	for _, dir := range slices.Sorted(maps.Keys(counts)) {
		switch {
		case dir == "":
		case len(named) == maxNamed:
			elsewhere += counts[dir]
		default:
			named = append(named, fmt.Sprintf("%d removed from %.200q", counts[dir], dir))
		}
	}
	if elsewhere > 0 && len(named) > 0 {
		return append(named, fmt.Sprintf("%d removed elsewhere", elsewhere))
	} else if elsewhere > 0 {
		return []string{fmt.Sprintf("%d removed", elsewhere)}
	}
	return named
}
