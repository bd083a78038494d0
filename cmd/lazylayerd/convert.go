package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/urfave/cli/v3"
	"golang.org/x/term"

	"github.com/lazylayer/lazylayer/buildkitwire/images"
	"github.com/lazylayer/lazylayer/index"
)

func convertCommand() *cli.Command {
	return &cli.Command{
		Name:      "convert",
		Usage:     "rewrite a layer, an image or a cache as zstd:chunked",
		ArgsUsage: "SOURCE DEST",
		Description: "SOURCE and DEST are both layer files, or both registry references. Diff IDs do not change.\n" +
			"Prints the digest of the result.\n\n" +
			"  lazylayerd convert layer.tar.gz layer.tar.zst\n" +
			"  lazylayerd convert localhost:5000/app:cache localhost:5000/app:lazy-cache",
		Flags: []cli.Flag{
			&cli.IntFlag{Name: "compression-level", Usage: "zstd `LEVEL`, from 1 to 22", Value: index.DefaultLevel, Validator: func(level int) error {
				if level < 1 || level > 22 {
					return errors.New("it must be from 1 to 22")
				}
				return nil
			}},
			&cli.BoolFlag{Name: "json", Usage: "print the result as JSON"},
		},
		Action: withTwoArguments(convert),
	}
}

func convert(ctx context.Context, command *cli.Command, source, dest string) error {
	var read atomic.Int64
	stop := showProgress(&read)
	result, err := images.Convert(ctx, source, dest, images.ConvertOptions{
		Level:  command.Int("compression-level"),
		OnRead: func(bytes int) { read.Add(int64(bytes)) },
	})
	stop()
	if err != nil {
		return err
	}
	if command.Bool("json") {
		return json.NewEncoder(os.Stdout).Encode(struct {
			Digest digest.Digest `json:"digest"`
		}{result})
	}
	_, err = fmt.Println(result)
	return err
}

// showProgress keeps one line up to date, if standard error is a terminal.
func showProgress(bytes *atomic.Int64) (stop func()) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return func() {}
	}
	const clearLine = "\r\x1b[K"
	stopping := make(chan struct{})
	go func() {
		for tick := time.Tick(200 * time.Millisecond); ; {
			select {
			case <-tick:
				fmt.Fprintf(os.Stderr, clearLine+"converting: %.1f MB read", float64(bytes.Load())/1e6)
			case <-stopping:
				return
			}
		}
	}()
	return func() {
		stopping <- struct{}{}
		fmt.Fprint(os.Stderr, clearLine)
	}
}
