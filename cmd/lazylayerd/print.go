package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"

	"github.com/docker/go-units"
	"github.com/opencontainers/go-digest"
	"github.com/urfave/cli/v3"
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
