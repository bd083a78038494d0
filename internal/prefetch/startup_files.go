package prefetch

// StartupFiles are what runc and a dynamically linked shell read before any
// command runs. Each would otherwise cost a round trip of its own, in turn.
var StartupFiles = []string{
	"/etc/passwd", "/etc/group", "/bin/sh", "/etc/ld.so.cache",
	"/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/lib/ld-musl-x86_64.so.1",
	"/lib/ld-linux-aarch64.so.1", "/lib/aarch64-linux-gnu/libc.so.6", "/lib/ld-musl-aarch64.so.1",
}
