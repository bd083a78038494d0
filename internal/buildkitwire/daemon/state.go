package daemon

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	prometheusclient "github.com/prometheus/client_golang/prometheus"

	"github.com/gofrs/flock"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
)

// lockState takes, for buildkitd, the same lock as stock, so that neither runs beside the other.
func lockState(root, role string, started *closers) error {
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
	started.add(func() error { return errors.Join(os.Truncate(lock.Path(), 0), lock.Unlock()) })
	return os.WriteFile(lock.Path(), fmt.Appendf(nil, "lazylayerd, process %d", os.Getpid()), 0o600)
}

// startLedger offers an account of the layers as metrics, and in the state directory.
func startLedger(stateDir string, started *closers) (*ledger.Ledger, error) {
	account := ledger.New()
	stop, err := account.ServeIn(stateDir)
	if err != nil {
		return nil, fmt.Errorf("serving the status: %w", err)
	}
	started.add(stop)
	return account, prometheusclient.Register(account)
}
