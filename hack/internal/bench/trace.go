package main

import "io"

func traceOldStock(io.Writer, *inputs, int) error { return nil }
