package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/docker/go-units"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/util/printable"
)

// printError writes one line.
func printError(err error) {
	fmt.Fprintln(os.Stderr, "lazylayerd:", printable.Text(strings.ReplaceAll(err.Error(), "\n", "; ")))
}

// printJSON prints result as JSON, and also escapes the control characters that JSON allows unescaped.
func printJSON(result any) error {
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
			row[i] = printable.Text(row[i])
		}
		fmt.Fprintln(table, strings.TrimRight(strings.Join(row, "\t"), "\t"))
	}
	return table.Flush()
}

// printTables leaves out empty tables, and puts a blank line between the others.
func printTables(tables ...[][]string) error {
	for i, rows := range slices.DeleteFunc(tables, func(rows [][]string) bool { return len(rows) == 0 }) {
		if i > 0 {
			fmt.Println()
		}
		if err := printTable(rows); err != nil {
			return err
		}
	}
	return nil
}

func shortDigest(d digest.Digest) string {
	_, encoded, _ := strings.Cut(d.String(), ":")
	if encoded == "" {
		return "-"
	}
	return encoded[:min(len(encoded), 12)]
}

func size(bytes int64) string { return units.HumanSizeWithPrecision(float64(bytes), 3) }
