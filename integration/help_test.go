package integration

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// everyHelp returns the help text of a command and of all its subcommands, keyed by the command's words.
func everyHelp(t *testing.T, words ...string) map[string]string {
	help := printed(t, append(slices.Clone(words), "--help")...)
	all := map[string]string{strings.Join(words, " "): help}
	_, commands, _ := strings.Cut(help, "COMMANDS:\n")
	commands, _, _ = strings.Cut(commands, "\n\n")
	for line := range strings.Lines(commands) {
		if name := strings.Fields(line)[0]; name != "help," {
			maps.Copy(all, everyHelp(t, append(slices.Clone(words), name)...))
		}
	}
	return all
}

func TestEveryCommandHasAnExampleAndIsInTheManual(t *testing.T) {
	t.Parallel()
	helps, manual := everyHelp(t), string(must(os.ReadFile("../docs/commands.md"))(t))
	require.Contains(t, helps, "history export")
	for command, help := range helps {
		_, description, _ := strings.Cut(help, "DESCRIPTION:")
		require.Regexp(t, `(?m)^     .*lazylayerd `+command, description, "%q has no example", command)
		require.Contains(t, manual, strings.TrimSpace("lazylayerd "+command))
		if command == "buildkitd" { // this command's flags are BuildKit's
			continue
		}
		for _, flag := range regexp.MustCompile(`(?m)^   (--[a-z-]+)`).FindAllStringSubmatch(help, -1) {
			require.Contains(t, manual, flag[1], "of %q", command)
		}
	}
}

func TestBashCompletes(t *testing.T) {
	t.Parallel()
	const tab = `source /usr/share/bash-completion/bash_completion; source <(lazylayerd completion bash)
		COMP_LINE=$1 COMP_POINT=${#1}; read -ra COMP_WORDS <<< "$1"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
		__lazylayerd_bash_autocomplete; echo "${COMPREPLY[*]}"`
	for line, want := range map[string]string{
		"lazylayerd co":                             "convert completion",
		"lazylayerd history e":                      "export",
		"lazylayerd ls ./a /b --l":                  "--layer",
		"lazylayerd buildkitd --chunk":              "--chunk-cache-size",
		"lazylayerd history export --addr a --tlsd": "--tlsdir",
		"lazylayerd cat hel":                        "", // the shell then offers files
	} {
		command := exec.Command("bash", "-c", tab, "bash", line)
		command.Env = []string{"PATH=" + filepath.Dir(must(host.Path(harness.Lazylayerd))(t)) + ":" + os.Getenv("PATH")}
		stdout, stderr, _ := finish(t, command)
		require.Equal(t, want+"\n", stdout, "%s: %s", line, stderr)
	}
}

func TestCompletionNeverRunsTheCommand(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/layer.tar", harness.Tar(textFile("a")), 0o644))
	for _, line := range [][]string{{"convert"}, {"convert", "--"}} {
		printed(t, append(line, dir+"/layer.tar", dir+"/converted", "--generate-shell-completion")...)
		require.NoFileExists(t, dir+"/converted")
	}
}
