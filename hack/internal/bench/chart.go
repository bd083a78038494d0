package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
)

// The chart has one panel per workload and link. These sizes are in pixels.
const (
	panelWidth = 455
	labelWidth = 150
	longestBar = 240
	rowHeight  = 17
)

// drawSaved draws one chart from the saved reports of several runs.
func drawSaved(chart string, reports []string) error {
	var all report
	for _, path := range reports {
		var saved report
		text, err := os.ReadFile(path)
		if err == nil {
			err = json.Unmarshal(text, &saved)
		}
		if err != nil {
			return fmt.Errorf("report %s: %w", path, err)
		}
		all.Cores, all.Results = saved.Cores, append(all.Results, saved.Results...)
	}
	return os.WriteFile(chart, all.chart(), 0o644)
}

// chart draws the medians of builds as bars. Each workload has a scale of its own.
func (r *report) chart() []byte {
	var body bytes.Buffer
	var links []string
	for _, x := range r.Results {
		if x.Link != remote.name && !slices.Contains(links, x.Link) {
			links = append(links, x.Link)
		}
	}
	top := rowHeight * 2
	for _, s := range allScenarios {
		results := slices.DeleteFunc(slices.Clone(r.Results), func(x result) bool { return x.Workload != s.name })
		if len(results) == 0 || s.record != nil || strings.HasPrefix(s.name, "scale") {
			continue
		}
		var slowest float64
		for _, x := range results {
			slowest = max(slowest, x.Seconds)
		}
		rows := make([]int, len(links))
		for _, x := range results {
			column := slices.Index(links, x.Link)
			left := column * panelWidth
			if rows[column]++; rows[column] == 1 {
				fmt.Fprintf(&body, `<text x="%d" y="%d" font-weight="bold">%s, %s</text>`+"\n", left+10, top+rowHeight, s.name, x.Link)
			}
			drawBar(&body, x, left+labelWidth, top+(rows[column]+1)*rowHeight, x.Seconds/slowest*longestBar)
		}
		top += (slices.Max(rows) + 2) * rowHeight
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
<text x="10" y="20">Seconds per build; shorter is better. Medians on %d cores.</text>
%s</svg>
`, len(links)*panelWidth, top, r.Cores, body.Bytes())
}

func drawBar(out *bytes.Buffer, x result, left, baseline int, length float64) {
	color := "#9aa3ad"
	if slices.ContainsFunc([]string{"lazylayer", "snapshotter", "no-fuse"}, func(ours string) bool { return strings.HasPrefix(x.Contender, ours) }) {
		color = "#1668c7"
	}
	fmt.Fprintf(out, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-6, baseline, x.Contender)
	fmt.Fprintf(out, `<rect x="%d" y="%d" width="%.1f" height="12" fill="%s"/>`, left, baseline-10, length, color)
	fmt.Fprintf(out, `<text x="%.1f" y="%d">%.3g</text>`+"\n", float64(left)+length+5, baseline, x.Seconds)
}
