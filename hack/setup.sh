# shellcheck shell=bash
# The other scripts in hack source this file.
# It installs what is missing on Debian or Ubuntu, and changes to the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export LAZYLAYER_WORK=${LAZYLAYER_WORK:-/var/tmp/lazylayer-$EUID}
export PATH=$LAZYLAYER_WORK/go/bin:$PATH:/usr/local/go/bin:/usr/sbin:/sbin
export CGO_ENABLED=0
# An old buildx that makes one gRPC call for every small read. hack/peers pins the current buildx.
export OLD_BUILDX=docker-buildx=0.34.1

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

install_packages() {
	local package missing=()
	for package in "$@"; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	echo "installing ${missing[*]}" >&2
	as_root apt-get update -qq >&2
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

# Installs a package that starts a system-wide service, and disables the service. The tests run private instances.
install_server() {
	command -v "$1" >/dev/null && return
	install_packages "$1"
	if [[ -d /run/systemd/system ]]; then as_root systemctl disable --now "$1" >&2; fi
}

# Installs NAME=VERSION packages from conda-forge.
# Without micromamba it only warns, because everything that does not need these programs can still run.
install_from_conda() {
	local prefix=$LAZYLAYER_WORK/conda package missing=() verb=create
	for package in "$@"; do
		compgen -G "$prefix/conda-meta/${package/=/-}*.json" >/dev/null || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	if ! command -v micromamba >/dev/null; then
		echo "micromamba is not installed, so what needs ${missing[*]} cannot run" >&2
		return
	fi
	echo "installing ${missing[*]} into $prefix" >&2
	[[ ! -d $prefix/conda-meta ]] || verb=install
	micromamba "$verb" -y -q -p "$prefix" --override-channels -c conda-forge "${missing[@]}" >&2
}

# Installs hack/tools/npm with conda-forge's Node, if that Node is installed. The packages' install scripts do not run.
install_from_npm() {
	local prefix=$LAZYLAYER_WORK/npm node=$LAZYLAYER_WORK/conda/bin
	[[ -x $node/npm ]] || return 0
	cmp -s hack/tools/npm/package-lock.json "$prefix/installed.json" && return
	echo "installing hack/tools/npm into $prefix" >&2
	mkdir -p "$prefix"
	cp hack/tools/npm/package{,-lock}.json "$prefix"
	PATH=$node:$PATH npm --prefix "$prefix" ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error >&2
	cp hack/tools/npm/package-lock.json "$prefix/installed.json"
}

# Installs what hack/release needs, including a C compiler for each released architecture.
install_release_tools() {
	local other=aarch64
	[[ $(uname -m) != aarch64 ]] || other=x86-64
	install_packages mmdebstrap debian-archive-keyring gcc "gcc-$other-linux-gnu" pkg-config
}

# Installs Go if needed. Go 1.21 and later download the release that go.mod names, but Debian 12 has only Go 1.19.
install_go() {
	go list -m >/dev/null 2>&1 && return
	GOTOOLCHAIN=auto go list -m >/dev/null 2>&1 && export GOTOOLCHAIN=auto && return
	local url
	url=https://dl.google.com/go/go$(awk '$1 == "go" {print $2}' go.mod).linux-$(dpkg --print-architecture).tar.gz
	echo "installing Go into $LAZYLAYER_WORK" >&2
	install_packages curl ca-certificates
	curl -fsSL -o "$LAZYLAYER_WORK/go.tar.gz" "$url"
	echo "$(curl -fsSL "$url.sha256")  $LAZYLAYER_WORK/go.tar.gz" | sha256sum --check --quiet
	rm -rf "$LAZYLAYER_WORK/go"
	tar -C "$LAZYLAYER_WORK" -xzf "$LAZYLAYER_WORK/go.tar.gz"
	rm "$LAZYLAYER_WORK/go.tar.gz"
	unset GOROOT
	hash -r
}

# Sets up the non-root user that runs the daemons, with subordinate IDs.
# That user is the current user, or lazylayer-test if the current user is root.
add_user() {
	local name=lazylayer-test first
	((EUID == 0)) || name=$(id -un)
	id "$name" >/dev/null 2>&1 || useradd --no-create-home --shell /usr/sbin/nologin "$name"
	grep -qs "^$name:" /etc/subuid && grep -qs "^$name:" /etc/subgid && return
	as_root touch /etc/subuid /etc/subgid
	first=$(awk -F: 'BEGIN {end = 100000} $2 + $3 > end {end = $2 + $3} END {printf "%.0f", end}' /etc/subuid /etc/subgid)
	as_root usermod --add-subuids "$first-$((first + 65535))" --add-subgids "$first-$((first + 65535))" "$name"
}

mkdir -p "$LAZYLAYER_WORK"
if [[ -L $LAZYLAYER_WORK || ! -O $LAZYLAYER_WORK ]]; then
	echo "$LAZYLAYER_WORK is not this user's directory: set LAZYLAYER_WORK" >&2
	exit 1
fi
# Keep an existing runc, because Docker's packages include their own runc and conflict with Debian's package.
command -v runc >/dev/null || install_packages runc
install_packages rootlesskit uidmap fuse3 busybox-static zstd ca-certificates
install_server docker-registry
install_go
add_user
# Use -trimpath as a release does, so that hack/release finds BuildKit in Go's build cache.
GOFLAGS="$(go env GOFLAGS) -trimpath"
export GOFLAGS
