package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/docker/go-units"
	"github.com/opencontainers/go-digest"
	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/images"
)

func jsonFlag() cli.Flag { return &cli.BoolFlag{Name: "json", Usage: "print the result as JSON"} }

// printable keeps text from a layer or a registry from acting on the terminal.
func printable(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return safe.String()
}

// printError writes one line.
func printError(err error) {
	fmt.Fprintln(os.Stderr, "lazylayerd:", printable(strings.ReplaceAll(err.Error(), "\n", "; ")))
}

// printJSON also escapes the control characters that JSON allows bare.
func printJSON[Result any](result Result) error {
	text, err := json.Marshal(result)
	if err != nil {
		return err
	}
	var safe strings.Builder
	for _, r := range string(text) {
		if unicode.IsControl(r) {
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	_, err = fmt.Println(safe.String())
	return err
}

func printTable(rows [][]string) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = printable(row[i])
		}
		fmt.Fprintln(table, strings.TrimRight(strings.Join(row, "\t"), "\t"))
	}
	return table.Flush()
}

func shortDigest(d digest.Digest) string {
	_, encoded, _ := strings.Cut(d.String(), ":")
	if encoded == "" {
		return "-"
	}
	return encoded[:min(len(encoded), 12)]
}

func size(bytes int64) string { return units.HumanSizeWithPrecision(float64(bytes), 3) }

// showProgress keeps one line up to date, if standard error is a terminal.
func showProgress(action string) (progress *images.Progress, stop func()) {
	progress = &images.Progress{}
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return progress, func() {}
	}
	const clearLine = "\r\x1b[K"
	stopping := make(chan struct{})
	go func() {
		for tick := time.Tick(100 * time.Millisecond); ; {
			select {
			case <-tick:
				if total := progress.Total.Load(); total > 0 {
					fmt.Fprintf(os.Stderr, clearLine+"%s: %s of %s", action, size(progress.Done.Load()), size(total))
				}
			case <-stopping:
				return
			}
		}
	}()
	return progress, func() {
		stopping <- struct{}{}
		fmt.Fprint(os.Stderr, clearLine)
	}
}
