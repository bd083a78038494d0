package main

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/lazylayer/lazylayer/internal/tools/images"
)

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
