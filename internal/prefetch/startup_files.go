package prefetch

// StartupFiles lists the files that runc and a dynamically linked shell read before any command runs. Without
// prefetching, each file would cost its own round trip, one after another.
var StartupFiles = []string{
	"/etc/passwd", "/etc/group", "/bin/sh", "/etc/ld.so.cache",
	"/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu/libc.so.6", "/lib64/libc.so.6", "/lib/ld-musl-x86_64.so.1",
	"/lib/ld-linux-aarch64.so.1", "/lib/aarch64-linux-gnu/libc.so.6", "/lib/ld-musl-aarch64.so.1",
}
