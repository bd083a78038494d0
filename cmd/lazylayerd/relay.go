package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/history/relay"
	"github.com/lazylayer/lazylayer/internal/util/printable"
)

func relayCommand() *cli.Command {
	return &cli.Command{
		Name:  "relay",
		Usage: "speed up an unmodified client of a remote builder, until SIGINT or SIGTERM",
		Description: "Passes every call through, and answers small reads of build records from read-ahead.\n\n" +
			"  lazylayerd relay --listen unix:///tmp/relay.sock --addr tcp://builder:1234 --tlsdir ./certs &\n" +
			"  docker buildx create --use --driver remote unix:///tmp/relay.sock",
		Flags: append([]cli.Flag{
			textFlag("listen", "listen on `ADDRESS` (default: lazylayer/relay.sock in $XDG_RUNTIME_DIR, or else in ~/.cache)"),
			switchFlag("allow-open-port", "listen on TCP, with no authentication, although the builder has some"),
		}, builderFlags()...),
		Action: withArguments(0, 0, runRelay),
	}
}

var errOpenPort = errors.New(
	"a TCP port would let anyone use the builder with your rights: listen on unix://PATH, or give --allow-open-port")

func runRelay(ctx context.Context, command *cli.Command) error {
	endpoint := endpointOf(command)
	address, err := relayAddress(command)
	if err != nil {
		return err
	}
	isTCP := strings.HasPrefix(address, "tcp://")
	if isTCP && !endpoint.IsOpen() && !command.Bool("allow-open-port") {
		return usageError(command, errOpenPort)
	}
	// Connect before listening, so that a relay can never connect to itself.
	connection, err := endpoint.Connect(ctx)
	if err != nil {
		return err
	}
	defer connection.Close()
	listener, err := relay.Listen(address)
	if err != nil {
		return err
	}
	if isTCP {
		fmt.Fprintln(os.Stderr, "anyone who can reach this port can run builds")
	}
	fmt.Fprintf(os.Stderr, "relaying on %s://%s\n", listener.Addr().Network(), printable.Text(listener.Addr().String()))
	return relay.Serve(ctx, listener, connection)
}

func relayAddress(command *cli.Command) (string, error) {
	if address := command.String("listen"); address != "" {
		return address, nil
	}
	cacheDir, err := os.UserCacheDir()
	dir := cmp.Or(os.Getenv("XDG_RUNTIME_DIR"), cacheDir)
	if dir == "" {
		return "", usageError(command, fmt.Errorf("--listen is needed: %w", err))
	}
	return "unix://" + filepath.Join(dir, "lazylayer", "relay.sock"), nil
}
