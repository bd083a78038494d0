package main

import (
	"errors"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/lazylayer/lazylayer/internal/connect"
)

// builderFlags returns the same connection flags that buildctl has.
func builderFlags() []cli.Flag {
	const longestTimeout = 1_000_000
	return []cli.Flag{
		&cli.StringFlag{Name: "addr", Usage: "the builder's `ADDRESS` (default: this user's buildkitd, or else the system's)", Sources: cli.EnvVars("BUILDKIT_HOST")},
		&cli.StringFlag{Name: "tlscacert", Usage: "trust the authority in `FILE`"},
		&cli.StringFlag{Name: "tlscert", Usage: "present the certificate in `FILE`"},
		&cli.StringFlag{Name: "tlskey", Usage: "the certificate's key, in `FILE`"},
		&cli.StringFlag{Name: "tlsdir", Usage: "take ca.pem, cert.pem and key.pem, or ca.crt, tls.crt and tls.key, from `DIR`"},
		&cli.StringFlag{Name: "tlsservername", Usage: "expect `NAME` in the builder's certificate (default: the address's host)"},
		&cli.BoolFlag{Name: "wait", Usage: "keep trying, until the timeout, while the builder is not there"},
		&cli.IntFlag{Name: "timeout", Usage: "give up on a builder that is silent for `SECONDS`; 0 is never", Value: int(connect.DefaultTimeout.Seconds()), Validator: func(seconds int) error {
			if seconds < 0 || seconds > longestTimeout {
				return errors.New("it must be from 0 to 1000000")
			}
			return nil
		}},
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
