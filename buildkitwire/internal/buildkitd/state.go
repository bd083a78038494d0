package buildkitd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// LockState locks the state directory for role. For the role "buildkitd" it takes the same lock as stock, so that the
// two daemons cannot use the directory at the same time.
func LockState(root, role string, started *Closers) error {
	if err := os.MkdirAll(root, 0o700); err != nil {
		return fmt.Errorf("creating the state directory: %w", err)
	}
	lock := flock.New(filepath.Join(root, role+".lock"))
	locked, err := lock.TryLock()
	if err != nil {
		return fmt.Errorf("locking the state directory: %w", err)
	}
	if !locked {
		holder := "another " + role
		if name, _ := os.ReadFile(lock.Path()); len(name) > 0 {
			holder = fmt.Sprintf("%.100q", name)
		}
		return fmt.Errorf("the state directory %s is in use by %s", root, holder)
	}
	started.Add(func() error { return errors.Join(os.Truncate(lock.Path(), 0), lock.Unlock()) })
	return os.WriteFile(lock.Path(), fmt.Appendf(nil, "lazylayerd, process %d", os.Getpid()), 0o600)
}
