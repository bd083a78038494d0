// Package scratch makes files that have no name, so that a failure or a kill leaves
// nothing behind. They hold their room on disk until they are closed.
package scratch

import (
	"errors"
	"os"
)

// File makes one on dir's filesystem. An empty dir means $TMPDIR.
func File(dir string) (*os.File, error) {
	file, err := os.CreateTemp(dir, ".lazylayer-") // not every filesystem has O_TMPFILE
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
