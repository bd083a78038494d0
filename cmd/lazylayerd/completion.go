package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"
)

// completionFlag ends the command line with which a shell asks for completions.
const completionFlag = "--generate-shell-completion"

func describeCompletion(command *cli.Command) {
	command.Hidden, command.Usage, command.Action = false, "print a shell's completion script", needsCommand
	command.Description = "  source <(lazylayerd completion bash)"
	for _, shell := range command.Commands {
		shell.Usage, shell.Description = "print it for "+shell.Name, "  "+completionExamples[shell.Name]
	}
	_ = command.Walk(adoptConventions)
}

var completionExamples = map[string]string{
	"bash": "source <(lazylayerd completion bash)",
	"zsh":  "source <(lazylayerd completion zsh)",
	"fish": "lazylayerd completion fish > ~/.config/fish/completions/lazylayerd.fish",
	"pwsh": "lazylayerd completion pwsh > lazylayerd.ps1; . ./lazylayerd.ps1",
}

// isCompletingPastFlags detects a completion request after "--", for which the library would run the command itself.
func isCompletingPastFlags(arguments []string) bool {
	last := len(arguments) - 1
	return last > 0 && arguments[last] == completionFlag && slices.Contains(arguments[:last-1], "--")
}

// complete suggests flags for a word that starts with "-", and commands otherwise. If it suggests nothing, the shell
// suggests files.
func complete(_ context.Context, command *cli.Command) {
	out := command.Root().Writer
	if word := os.Args[len(os.Args)-2]; strings.HasPrefix(word, "-") {
		for _, flag := range command.VisibleFlags() {
			if name := "--" + flag.Names()[0]; strings.HasPrefix(name, word) && name != word {
				fmt.Fprintln(out, name)
			}
		}
		return
	}
	for _, below := range command.VisibleCommands() {
		fmt.Fprintf(out, "%s:%s\n", below.Name, below.Usage)
	}
}
