package main

import (
	"fmt"
	"math"

	"github.com/urfave/cli/v3"
)

func textFlag(name, usage string) cli.Flag   { return &cli.StringFlag{Name: name, Usage: usage} }
func switchFlag(name, usage string) cli.Flag { return &cli.BoolFlag{Name: name, Usage: usage} }
func jsonFlag() cli.Flag                     { return switchFlag("json", "print the result as JSON") }

// numberFlag accepts the numbers from least to most. A most of math.MaxInt means no limit.
func numberFlag(name, usage string, byDefault, least, most int) cli.Flag {
	return &cli.IntFlag{Name: name, Usage: usage, Value: byDefault, Validator: func(n int) error {
		switch {
		case n >= least && n <= most:
			return nil
		case most == math.MaxInt:
			return fmt.Errorf("it must be at least %d", least)
		}
		return fmt.Errorf("it must be from %d to %d", least, most)
	}}
}
