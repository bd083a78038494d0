package integration

// Each kind of daemon builds each Dockerfile twice. The second build starts on empty state and imports the first
// build's cache. {version} changes between the builds, so that the last steps run on cached layers.

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// requireSameAsStock checks that both daemons produce the same files.
// It returns a description of the files, and lazylayerd's second build.
func (s *scene) requireSameAsStock(dockerfile string, flags ...string) (string, harness.Build) {
	s.Helper()
	secondBuild := func(program harness.Program, cache, attributes string) (string, harness.Build) {
		flags := append(harness.CacheFlags(s.ref(cache), attributes), flags...)
		s.buildAndStop(start(s.T, harness.DaemonOptions{Program: program}), strings.ReplaceAll(dockerfile, "{version}", "1"), flags...)
		s.link.TakeTraffic()
		daemon := start(s.T, harness.DaemonOptions{Program: program})
		defer func() { require.NoError(s, daemon.Stop()) }()
		return filesOf(s.T, daemon, strings.ReplaceAll(dockerfile, "{version}", "2"), flags...)
	}
	want, _ := secondBuild(harness.Buildkitd, "stocks", usersFlags)
	got, build := secondBuild(harness.Lazylayerd, "ours", chunked)
	require.Equal(s, want, got)
	cached, executed := build.Runs()
	require.True(s, cached > 0 && executed > 0 && !build.Extracted(), build.Progress)
	require.Regexp(s, "[1-9] layers? mounted lazily", build.Progress)
	return got, build
}

func (s *scene) pushToolchain(layer []byte, env ...string) (from string) {
	require.NoError(s, s.registry.PushImage("toolchain", ocispec.ImageConfig{Env: env}, must(harness.BusyboxLayer())(s.T), layer))
	return "FROM " + s.ref("toolchain") + " AS build\n"
}

func TestPackageInstallIsAsInStock(t *testing.T) {
	s := newScene(t)
	files, _ := s.requireSameAsStock(s.pushToolchain(dpkgFiles(t).layer(t), "PATH=/usr/bin:/bin", "SOURCE_DATE_EPOCH=1") + `
RUN <<'EOF'
set -e
mkdir -p /var/lib/dpkg/updates /var/lib/dpkg/info /debs && touch /var/lib/dpkg/status && ln -s /bin/true /usr/bin/ldconfig
for v in 0 1 2; do
  mkdir -p /p/DEBIAN /p/etc /p/usr/share/app/only-$v /p/usr/lib && cd /p
  printf 'Package: app\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: test\n' $v > DEBIAN/control
  printf '#!/bin/sh\necho "$@" >> /var/lib/app-configured\n' > DEBIAN/postinst && chmod 755 DEBIAN/postinst
  echo /etc/app.conf > DEBIAN/conffiles && echo setting=$v > etc/app.conf
  for i in $(seq 40); do seq $((i * 100 + v)) > usr/share/app/only-$v/$i; echo $v > usr/share/app/$i; done
  cp /bin/busybox usr/lib/app && chmod 4755 usr/lib/app && ln usr/lib/app usr/lib/app-link && ln -s only-$v usr/share/app/current
  if [ $v = 0 ]; then ln -s app usr/lib/changes; else echo $v > usr/lib/changes; fi
  cd / && /usr/bin/dpkg-deb -Zgzip --build /p /debs/$v.deb && rm -r /p
done
EOF
RUN /usr/bin/dpkg --log=/dev/null -i /debs/0.deb && echo edited >> /etc/app.conf
RUN /usr/bin/dpkg --log=/dev/null --force-confold -i /debs/{version}.deb && /usr/bin/dpkg --verify app > /verified; test -s /verified && rm -r /debs
`)
	require.Contains(t, files, "usr/share/app/only-2/40")
	require.Contains(t, files, "etc/app.conf.dpkg-dist")
	require.NotContains(t, files, "only-0")
}

func TestGoBuildIsAsInStock(t *testing.T) {
	s := newScene(t)
	_, build := s.requireSameAsStock(s.pushToolchain(goLayer(t, "runtime", "strconv"), "PATH=/usr/local/go/bin:/bin", "HOME=/root", "CGO_ENABLED=0", "GOFLAGS=-trimpath") + `
WORKDIR /src
RUN printf 'module app\ngo 1.22\n' > go.mod && go build strconv runtime
RUN printf 'package main\nimport "strconv"\nfunc main() { println("version", strconv.Itoa({version})) }\n' > main.go && go build -v -o /app && /app
FROM scratch
COPY --from=build /app /
`)
	require.True(t, build.Printed("version 2"), build.Progress)
	require.False(t, build.Printed("runtime"), "Go's own cache, in a lazy layer, must still hold")
}

func TestNodeBuildIsAsInStock(t *testing.T) {
	s := newScene(t)
	layer, bin := nodeLayer(t)
	files, _ := s.requireSameAsStock(s.pushToolchain(layer, "PATH="+bin+":/bin", "HOME=/root", "npm_config_offline=true", "npm_config_update_notifier=false") + `
WORKDIR /app
RUN cp -r /npm/node_modules/semver /tmp/package && tar -czf /tmp/semver.tgz -C /tmp package && \
    echo '{"name":"app","scripts":{"build":"node build.js"},"dependencies":{"semver":"file:/tmp/semver.tgz"}}' > package.json && \
    node /npm/bin/npm-cli.js install --no-audit --no-package-lock --ignore-scripts && rm node_modules/.package-lock.json
RUN echo 'require("fs").writeFileSync("built-" + require("semver").inc("{version}.0.0", "minor"), Object.keys(require.cache).join())' > build.js && \
    node /npm/bin/npm-cli.js run build
FROM scratch
COPY --from=build /app /app
`)
	require.Contains(t, files, "app/built-2.1.0")
	require.Contains(t, files, "app/node_modules/semver/index.js")
}

func TestDeletesAndRenamesAcrossLayersAreAsInStock(t *testing.T) {
	s := newScene(t)
	files, _ := s.requireSameAsStock("FROM " + s.ref("base") + `
RUN mkdir -p /a/b/c /swap && seq 9 > /a/b/c/f && ln /a/b/c/f /a/hard && ln -s b/c /a/soft && echo x > /file && chown -R 12:34 /a/b && chmod 2750 /a/b
RUN mv /a/b /a/renamed && rm /base/deleted /file && mkdir /file && rmdir /swap && echo x > /swap && mv /base/data /a/data
RUN rm -r /base && mkdir /base && echo again > /base/deleted && ln -sf renamed/c /a/soft
RUN echo {version} >> /a/hard && mv /a/renamed/c /a/b && mv /a/data /file/ && truncate -s 300000 /file/data && rm -r /a/renamed && chmod 600 /swap
`)
	require.Contains(t, files, "a/b/f")
	require.NotContains(t, files, "unread")
}

// Each layer has many hard-linked files, so inode numbers would probably collide between layers if they could.
func TestOnlyHardLinksAreCopiedAsHardLinks(t *testing.T) {
	s := newScene(t)
	layer := func(name string) string {
		return fmt.Sprintf("RUN mkdir -p /out && cd /out && for i in $(seq 100); do echo %s$i > %[1]s$i && ln %[1]s$i %[1]s$i-again; done\n", name)
	}
	s.requireSameAsStock("FROM " + s.ref("base") + " AS made\n" + layer("a") + layer("b") + layer("c{version}") + "FROM made\nCOPY --from=made /out /copied\n")
}

func TestStagesAndPlatformsAreAsInStockAndReadOnlyWhatTheyNeed(t *testing.T) {
	s := newScene(t)
	s.lazyBase()
	files, _ := s.requireSameAsStock("FROM --platform=$BUILDPLATFORM "+s.ref("base")+` AS made
ARG TARGETARCH
RUN mkdir /out /unneeded && seq 100000 > /out/numbers && echo $TARGETARCH > /out/$TARGETARCH && ln -s numbers /out/link && head -c 9000000 /dev/urandom > /unneeded/noise
FROM --platform=$BUILDPLATFORM `+s.ref("base")+` AS reader
RUN --mount=from=made,source=/out,target=/out (echo {version}; cat /out/*) > /read
FROM scratch
COPY --from=reader /read /
COPY --from=made --chown=7:8 /out /copied-{version}
COPY --link --from=made /out /linked-{version}
`, "--opt", "platform=linux/"+runtime.GOARCH+",linux/riscv64")
	require.Contains(t, files, "linux_riscv64/linked-2/riscv64")
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(8<<20), "of 24 MB")
}

func TestOneTarUnderSeveralCompressions(t *testing.T) {
	s := newScene(t)
	convert(t, s.ref("base"), s.ref("base:indexed"))
	must(s.stock().Build("FROM "+s.ref("base"), "--output", "type=image,push=true,oci-mediatypes=true,compression=zstd,force-compression=true,name="+s.ref("base:zstd")))(t)
	var dockerfile string
	for _, tag := range []string{"latest", "indexed", "zstd"} {
		dockerfile += fmt.Sprintf("FROM %s AS %s\nRUN (echo %[2]s; cat /base/data) | md5sum > /sum-%[2]s\n", s.ref("base:"+tag), tag)
	}
	s.requireSameAsStock(dockerfile + "COPY --from=latest /sum-* /\nCOPY --from=indexed /sum-* /\nRUN cat /sum-* > /{version}")
}

func TestEveryOutputUnderEveryCompressionIsAsInStock(t *testing.T) {
	s := newScene(t)
	s.lazyBase()
	dockerfile := "FROM " + s.ref("base") + "\nRUN rm /base/unread /base/deleted && mkdir /d && seq 100000 > /d/numbers && ln /d/numbers /link\n"
	s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(chunked)...)
	stock := s.stock()
	want, _ := filesOf(t, stock, dockerfile, s.importFlags()...)

	// A push to the cache's own registry uses cross-repository mounts for every layer, and downloads none.
	s.link.TakeTraffic()
	s.buildAndStop(s.ours(), dockerfile, append(s.importFlags(), "--output", "type=image,push=true,name="+s.ref("pushed"))...)
	require.Less(t, s.link.TakeTraffic().BytesDown, int64(200_000))

	for _, compression := range []string{"uncompressed", "gzip", "estargz", "zstd", "zstd:chunked"} {
		s.run(compression, func(s *scene) {
			suffix := "-" + strings.ReplaceAll(compression, ":", "-")
			build := func(daemon *harness.Daemon, name, compression string) (dir string, image harness.Manifest) {
				dir, name = s.TempDir(), name+suffix
				attributes := ",oci-mediatypes=true,force-compression=true,compression-level=1,compression=" + compression
				must(daemon.Build(dockerfile, append(s.importFlags(),
					"--output", "type=image,push=true,name="+s.ref(name)+attributes, "--output", "type=local,dest="+dir+"/local",
					"--output", "type=oci,dest="+dir+"/oci.tar"+attributes, "--output", "type=docker,dest="+dir+"/docker.tar"+attributes)...))(s.T)
				return dir, must(s.registry.Manifest(name, "latest"))(s.T)
			}
			stocksDir, stocks := build(stock, "stock", strings.TrimSuffix(compression, ":chunked"))
			daemon := s.ours()
			dir, ours := build(daemon, "ours", compression)
			require.Equal(s, s.diffIDsOf(stocks), s.diffIDsOf(ours))
			for _, layout := range []string{"oci", "docker"} {
				must(harness.Output(exec.Command("tar", "-xf", filepath.Join(dir, layout+".tar"), "-C", dir, "--one-top-level")))(s.T)
				printed(s.T, "verify", "oci:"+filepath.Join(dir, layout))
				require.Equal(s, s.diffIDsOf(stocks), diffIDsIn(s.T, filepath.Join(dir, layout)))
			}
			must(harness.Output(exec.Command("diff", "--recursive", "--no-dereference", stocksDir+"/local", dir+"/local")))(s.T)
			got, _ := filesOf(s.T, daemon, dockerfile, s.importFlags()...)
			require.Equal(s, want, got)
		})
	}
}

func diffIDsIn(t *testing.T, layout string) []digest.Digest {
	read := func(blob digest.Digest) []byte {
		return must(os.ReadFile(filepath.Join(layout, "blobs/sha256", blob.Encoded())))(t)
	}
	listed := decode[ocispec.Index](t, must(os.ReadFile(filepath.Join(layout, "index.json")))(t))
	return decode[ocispec.Image](t, read(decode[ocispec.Manifest](t, read(listed.Manifests[0].Digest)).Config.Digest)).RootFS.DiffIDs
}
