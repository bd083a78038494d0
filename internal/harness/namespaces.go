package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const insideVariable = "LAZYLAYER_TEST_INSIDE"

// MainWithMounts is a TestMain for tests that mount filesystems. It runs the tests in a user namespace and, if root
// started them, also as real root. The given programs are on the tests' PATH.
func MainWithMounts(runTests func() int, programs ...Program) {
	if os.Getenv(insideVariable) != "" {
		os.Exit(runTests())
	}
	if err := runInside(programs); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func runInside(programs []Program) error {
	h, err := NewHost()
	if err != nil {
		return err
	}
	path := searchPath()
	for _, p := range programs {
		built, err := h.Path(p)
		if err != nil {
			return err
		}
		path = "PATH=" + filepath.Dir(built) + ":" + strings.TrimPrefix(path, "PATH=")
	}
	dir, err := h.TempDir()
	if err != nil {
		return err
	}
	defer h.RemoveAll(dir) //nolint:errcheck // the tests' result matters more
	// Copy the test binary, because the go command keeps it where the non-root user cannot read it.
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	copied := filepath.Join(dir, "test")
	if err := os.WriteFile(copied, program, 0o755); err != nil {
		return err
	}
	flags := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(flag string) bool { return strings.HasPrefix(flag, "-test.testlogfile") })
	commands := map[string]*exec.Cmd{"rootless": h.Command(append([]string{"rootlesskit", copied}, flags...)...)}
	if os.Geteuid() == 0 {
		commands["as root"] = exec.Command("unshare", append([]string{"--mount", copied}, flags...)...)
	}
	for mode, command := range commands {
		command.Env = append(command.Env, insideVariable+"=1", path, "TMPDIR="+dir)
		command.Stdout, command.Stderr = os.Stdout, os.Stderr
		if err := command.Run(); err != nil {
			return fmt.Errorf("tests failed %s: %w", mode, err)
		}
	}
	return nil
}
