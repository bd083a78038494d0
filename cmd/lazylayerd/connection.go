package main

import (
	"time"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/connect"
)

// builderFlags returns the same connection flags that buildctl has.
func builderFlags() []cli.Flag {
	const longestTimeout = 1_000_000
	defaultTimeout := int(connect.DefaultTimeout.Seconds())
	return []cli.Flag{
		&cli.StringFlag{
			Name: "addr", Sources: cli.EnvVars("BUILDKIT_HOST"),
			Usage: "the builder's `ADDRESS` (default: this user's buildkitd, or else the system's)",
		},
		textFlag("tlscacert", "trust the authority in `FILE`"),
		textFlag("tlscert", "present the certificate in `FILE`"),
		textFlag("tlskey", "the certificate's key, in `FILE`"),
		textFlag("tlsdir", "take ca.pem, cert.pem and key.pem, or ca.crt, tls.crt and tls.key, from `DIR`"),
		textFlag("tlsservername", "expect `NAME` in the builder's certificate (default: the address's host)"),
		switchFlag("wait", "keep trying, until the timeout, while the builder is not there"),
		numberFlag("timeout", "give up on a builder that is silent for `SECONDS`; 0 is never", defaultTimeout, 0, longestTimeout),
	}
}

func endpointOf(command *cli.Command) connect.Endpoint {
	return connect.Endpoint{
		Address: command.String("addr"),
		TLS: connect.TLS{
			CACert: command.String("tlscacert"), Cert: command.String("tlscert"), Key: command.String("tlskey"),
			Dir: command.String("tlsdir"), ServerName: command.String("tlsservername"),
		},
		Timeout: time.Duration(command.Int("timeout")) * time.Second,
		Wait:    command.Bool("wait"),
	}
}
