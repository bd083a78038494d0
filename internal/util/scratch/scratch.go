// Package scratch makes unnamed files, so that a failure or a kill leaves nothing behind. The files use disk
// space until they are closed.
package scratch

import (
	"errors"
	"os"
)

// File creates an unnamed file on dir's filesystem. An empty dir means $TMPDIR.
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
