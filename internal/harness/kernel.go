package harness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Kernel is one of Debian's kernels for amd64, with an initramfs that starts a [Machine].
type Kernel struct{ image, initramfs string }

var guestModules = []string{"virtio_pci", "virtio_blk", "virtio_net", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay", "fuse"}

// guestInit takes the host's root as its own, read-only, mounts the disk, and runs a shell on the serial port.
const guestInit = `#!/busybox sh
set -e
for module in /*.ko; do /busybox insmod $module || true; done # not every alternative suits the emulated CPU
/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sysfs /host/sys
/busybox mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
/busybox mount -t fusectl fusectl /host/sys/fs/fuse/connections
/busybox mount -t devtmpfs devtmpfs /host/dev
/busybox mount -t tmpfs -o mode=1777 tmpfs /host/run
/busybox mount -t tmpfs -o mode=1777 tmpfs /host/tmp
/busybox mount -t ext4 /host/dev/vda /host` + GuestDisk + `
/busybox chmod 666 /host/dev/fuse
/busybox ip link set lo up
/busybox ip link set eth0 up
/busybox ip address add 10.0.2.15/24 dev eth0
/busybox stty -echo -onlcr
echo "` + guestReady + `"
exec /busybox switch_root /host /bin/sh +i
`

// DebianKernel returns the kernel of a Debian suite, such as bookworm. It downloads the kernel only once.
func (h *Host) DebianKernel(suite string) (Kernel, error) {
	dir := filepath.Join(h.WorkDir, "kernels", suite)
	kernel := Kernel{filepath.Join(dir, "vmlinuz"), filepath.Join(dir, "initramfs")}
	files := filepath.Join(dir, "files")
	if _, err := os.Stat(kernel.image); err != nil {
		if err := downloadKernel(suite, kernel.image, files); err != nil {
			return kernel, fmt.Errorf("getting the kernel of Debian %s: %w", suite, err)
		}
	}
	_, err := Output(exec.Command("sh", "-ec", `cd "$0"; cp "$(command -v busybox)" busybox; printf %s "$1" > init; chmod 755 init
		ls | busybox cpio -o -H newc > "$2.$$"; mv "$2.$$" "$2"`, files, guestInit, kernel.initramfs))
	return kernel, err
}

// downloadKernel puts guestModules into the directory files, under names that sort in the order of loading.
func downloadKernel(suite, image, files string) (err error) {
	root := filepath.Join(filepath.Dir(image), "root")
	if err := errors.Join(os.RemoveAll(root), os.RemoveAll(files), os.MkdirAll(files, 0o755)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(root)) }()
	extract := exec.Command("mmdebstrap", "--quiet", "--variant=extract", "--architectures=amd64", "--include=linux-image-amd64", suite, root)
	if os.Geteuid() != 0 {
		extract.Args = append(extract.Args, "--mode=chrootless")
	}
	if _, err := Output(extract); err != nil {
		return err
	}
	images, _ := filepath.Glob(root + "/boot/vmlinuz-*")
	if len(images) != 1 {
		return fmt.Errorf("it has %d kernels", len(images))
	}
	release, base := strings.TrimPrefix(filepath.Base(images[0]), "vmlinuz-"), root
	if _, err := os.Stat(root + "/usr/lib/modules/" + release); err == nil {
		base += "/usr"
	}
	if _, err := Output(exec.Command("depmod", "--basedir", base, release)); err != nil {
		return err
	}
	arguments := append([]string{"--dirname", base, "--set-version", release, "--show-depends", "--all"}, guestModules...)
	needed, err := Output(exec.Command("modprobe", arguments...))
	if err != nil {
		return err
	}
	isCopied := map[string]bool{}
	for word := range strings.FieldsSeq(needed) {
		if !strings.HasPrefix(word, base) || isCopied[word] {
			continue
		}
		isCopied[word] = true
		module, err := Output(exec.Command("xz", "--decompress", "--stdout", "--force", word)) // also passes on a plain file
		if err != nil {
			return err
		}
		if err := os.WriteFile(fmt.Sprintf("%s/%02d.ko", files, len(isCopied)), []byte(module), 0o644); err != nil {
			return err
		}
	}
	return os.Rename(images[0], image)
}
