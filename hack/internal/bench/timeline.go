package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// status is one task in buildctl's rawjson progress.
type status struct {
	ID                 string
	Total              int64
	Started, Completed time.Time
}

// printTimeline shows when each layer was downloaded and extracted.
func printTimeline(out io.Writer, progress string, start time.Time) error {
	finished := map[string]status{}
	var extractions []status
	for line := range strings.Lines(progress) {
		var update struct{ Statuses []status }
		if err := json.Unmarshal([]byte(line), &update); err != nil {
			return fmt.Errorf("buildctl's progress: %w", err)
		}
		for _, task := range update.Statuses {
			if _, seen := finished[task.ID]; !seen && !task.Completed.IsZero() {
				if finished[task.ID] = task; strings.HasPrefix(task.ID, "extracting ") {
					extractions = append(extractions, task)
				}
			}
		}
	}
	if len(extractions) == 0 {
		return errors.New("the traced build extracted nothing")
	}
	slices.SortFunc(extractions, func(a, b status) int { return a.Started.Compare(b.Started) })
	span := func(task status) string {
		return fmt.Sprintf("%.1f-%.1f", task.Started.Sub(start).Seconds(), task.Completed.Sub(start).Seconds())
	}
	fmt.Fprintln(out, "layer\tMB\tdownloaded s\textracted s")
	for i, extraction := range extractions {
		download := finished[strings.TrimPrefix(extraction.ID, "extracting ")]
		fmt.Fprintf(out, "%d\t%.0f\t%s\t%s\n", i+1, float64(download.Total)/1e6, span(download), span(extraction))
	}
	return nil
}
