package integration

// These tests run real tools on three fresh builders in turn, with an edit between the builds.
// The results must match those of one stock builder that keeps its state.

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// downloads serves a tool's packages, and counts the package downloads.
type downloads struct {
	url, dir string
	count    atomic.Int32
}

func newDownloads(t *testing.T, suffix string) *downloads {
	d := &downloads{dir: t.TempDir()}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, suffix) {
			d.count.Add(1)
		}
		http.FileServer(http.Dir(d.dir)).ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	d.url = server.URL
	return d
}

func (d *downloads) put(t *testing.T, name string, content []byte) {
	path := filepath.Join(d.dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, content, 0o644))
}

// requireAsOnAWarmBuilder checks that fresh builders match a warm stock builder in /out, in the lines that start with
// "did", and in the number of downloads. It returns the last build's "did" lines.
func (s *scene) requireAsOnAWarmBuilder(d *downloads, dockerfile string) (did []string) {
	s.Helper()
	warm := s.stock()
	dockerfile += "FROM scratch\nCOPY --from=build /out /\n"
	for version := 1; version <= 3; version++ {
		text := strings.ReplaceAll(dockerfile, "{version}", fmt.Sprint(version))
		want, stocks := filesOf(s.T, warm, text)
		wantDownloads, daemon := d.count.Swap(0), s.ours()
		got, ours := filesOf(s.T, daemon, text, s.cacheFlags(withMounts)...)
		require.NoError(s, daemon.Stop())
		did = linesAfter("did", ours)
		require.NotEmpty(s, want)
		require.Equal(s, want, got)
		require.ElementsMatch(s, linesAfter("did", stocks), did, ours.Progress)
		require.Equal(s, wantDownloads, d.count.Swap(0))
		if version > 1 {
			require.Zero(s, wantDownloads, "the tool must use its cache")
			require.Regexp(s, `cache mount .* starts from .* mounted lazily`, ours.Progress)
		}
	}
	return did
}

// sayDid follows a command whose output is compared. It saves the output in /tmp/log, and prints the log on failure.
const sayDid = ` > /tmp/log 2>&1 || { cat /tmp/log; exit 1; }; `

func TestGoBuildsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	d := newDownloads(t, ".zip")
	var module bytes.Buffer
	archive, goMod := zip.NewWriter(&module), "module example.com/lib\ngo 1.22\n"
	for name, text := range map[string]string{"go.mod": goMod, "lib.go": "package lib\nimport \"strconv\"\nfunc Text(n int) string { return strconv.Itoa(n) }\n"} {
		must(must(archive.Create("example.com/lib@v1.0.0/" + name))(t).Write([]byte(text)))(t)
	}
	require.NoError(t, archive.Close())
	for extension, content := range map[string]string{"zip": module.String(), "mod": goMod, "info": `{"Version":"v1.0.0"}`} {
		d.put(t, "example.com/lib/@v/v1.0.0."+extension, []byte(content))
	}
	from := s.pushToolchain(goLayer(t, "runtime", "strconv"), "PATH=/usr/local/go/bin:/bin", "HOME=/root", "CGO_ENABLED=0", "GOFLAGS=-trimpath -mod=mod", "GOSUMDB=off", "GOPROXY="+d.url)
	require.Equal(t, []string{"app", "version 3"}, s.requireAsOnAWarmBuilder(d, from+`
WORKDIR /src
RUN printf 'module app\ngo 1.22\nrequire example.com/lib v1.0.0\n' > go.mod && \
    printf 'package main\nimport "example.com/lib"\nfunc main() { println("version", lib.Text({version})) }\n' > main.go
RUN --mount=type=cache,target=/root/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    (go build -v -o /out/app && /out/app)`+sayDid+`sed 's/^/did /' /tmp/log && find /root/.cache/go-build -type f -mmin -60 -exec touch -d @$(($(date +%s) - 7200)) {} +
`))
}

func TestNpmInstallsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	layer, bin := nodeLayer(t)
	d := newDownloads(t, ".tgz")
	d.put(t, "semver.tgz", []byte(must(harness.Output(exec.Command("tar", "-cz", "-C", bin+"/../lib/node_modules/npm/node_modules", "semver")))(t)))
	from := s.pushToolchain(layer, "PATH="+bin+":/bin", "HOME=/root", "npm_config_update_notifier=false", "npm_config_registry="+d.url)
	require.Equal(t, []string{"3.1.0"}, s.requireAsOnAWarmBuilder(d, from+`
WORKDIR /out
RUN echo '{"name":"app","version":"{version}.0.0","dependencies":{"semver":"`+d.url+`/semver.tgz"}}' > package.json
RUN --mount=type=cache,target=/root/.npm node /npm/bin/npm-cli.js install --prefer-offline --no-audit --no-fund --ignore-scripts && \
    node -p '"did " + require("semver").inc(require("./package.json").version, "minor")'
`))
}

// addCCompiler adds the files that gcc needs to link, and to compile code that includes no headers.
func (f hostFiles) addCCompiler(t *testing.T) {
	ask := func(flag string) string {
		return strings.TrimSpace(must(harness.Output(exec.Command("/usr/bin/gcc", flag)))(t))
	}
	for _, path := range []string{"/usr/bin/gcc", "/usr/bin/cc", "/usr/bin/as", "/usr/bin/ld", ask("-print-prog-name=cc1"), ask("-print-prog-name=collect2")} {
		f.addProgram(t, path, path)
	}
	for name := range strings.FieldsSeq("liblto_plugin.so Scrt1.o crti.o crtn.o crtbeginS.o crtendS.o libgcc.a libgcc_s.so libgcc_s.so.1 " +
		"libc.so libc_nonshared.a libm.so libm.so.6 libmvec.so.1 libutil.a librt.a libpthread.a libdl.a") {
		// gcc prints a relative path if this architecture has no such file.
		if path := ask("-print-file-name=" + name); filepath.IsAbs(path) {
			f[filepath.Clean(path)], f[strings.TrimPrefix(filepath.Clean(path), "/usr")] = path, path
		}
	}
}

func TestCcacheCompilesAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addCCompiler(t)
	files.addProgram(t, "/usr/bin/ccache", "/usr/bin/ccache")
	require.ElementsMatch(t, []string{"cache_miss 1", "direct_cache_hit 10", "exit 13"}, s.requireAsOnAWarmBuilder(&downloads{},
		s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin", "CCACHE_DIR=/ccache")+`
WORKDIR /src
RUN for i in $(seq 10); do echo "int f$i(void) { return $i; }" > f$i.c; done && echo 'int f10(void); int main(void) { return f10() + {version}; }' > main.c
RUN --mount=type=cache,target=/ccache ccache -z && for c in *.c; do ccache gcc -nostdinc -O2 -c $c || exit 1; done && mkdir /out && gcc -o /out/app *.o && \
    ccache --print-stats | awk '/^(cache_miss|direct_cache_hit)\t/ {print "did", $1, $2}' && { /out/app; echo did exit $?; }
`))
}

func cargoFiles(t *testing.T) hostFiles {
	files := hostFiles{}
	files.addCCompiler(t)
	files.addProgram(t, "/usr/bin/cargo", "/usr/bin/cargo")
	files.addProgram(t, "/usr/bin/rustc", "/usr/bin/rustc")
	libraries := strings.TrimSpace(must(harness.Output(exec.Command("/usr/bin/rustc", "--print", "target-libdir")))(t))
	for _, path := range must(filepath.Glob(libraries + "/*.rlib"))(t) {
		// rustc looks for these files relative to its own shared library.
		files[path], files[strings.TrimPrefix(path, "/usr")] = path, path
	}
	return files
}

func TestCargoBuildsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := cargoFiles(t)
	files.addTree(t, "/crates/itoa", must(filepath.Glob("/usr/share/cargo/registry/itoa-1.*"))(t)[0])
	require.Equal(t, []string{"Compiling app", "43"}, s.requireAsOnAWarmBuilder(&downloads{},
		s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin", "HOME=/root", "CARGO_NET_OFFLINE=true", "CARGO_INCREMENTAL=1")+`
WORKDIR /src
RUN mkdir -p .cargo src lib/src && printf '[source.crates-io]\nreplace-with = "debian"\n[source.debian]\ndirectory = "/crates"\n' > .cargo/config.toml && \
    sed -i '/^\[dependencies\./,/^$/d' /crates/itoa/Cargo.toml && \
    printf '[package]\nname = "app"\nversion = "1.0.0"\n[dependencies]\nlib = { path = "lib" }\n' > Cargo.toml && \
    printf '[package]\nname = "lib"\nversion = "1.0.0"\n[dependencies]\nitoa = "1"\n' > lib/Cargo.toml && \
    echo 'extern crate itoa; pub fn text(n: u32) -> String { itoa::Buffer::new().format(n).to_owned() }' > lib/src/lib.rs
RUN echo 'extern crate lib; fn main() { println!("{}", lib::text(40 + {version})) }' > src/main.rs
RUN --mount=type=cache,target=/src/target cargo build --release`+sayDid+`awk '/Compiling|warning/ {print "did", $1, $2}' /tmp/log && \
    mkdir /out && cp target/release/app /out && echo did $(/out/app)
`))
}

func TestAptInstallsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	d, source := newDownloads(t, ".deb"), t.TempDir()
	const control = "Package: app\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: test\n"
	require.NoError(t, os.Chmod(source, 0o755))
	require.NoError(t, os.Mkdir(source+"/DEBIAN", 0o755))
	require.NoError(t, os.WriteFile(source+"/DEBIAN/control", []byte(control), 0o644))
	require.NoError(t, os.WriteFile(source+"/installed", harness.Content(3, 1<<20), 0o644))
	must(harness.Output(exec.Command("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", source, d.dir+"/app.deb")))(t)
	deb := must(os.ReadFile(d.dir + "/app.deb"))(t)
	index := fmt.Appendf(nil, "%sFilename: app.deb\nSize: %d\nSHA256: %x\n", control, len(deb), sha256.Sum256(deb))
	d.put(t, "Packages", index)
	d.put(t, "Release", fmt.Appendf(nil, "Date: Mon, 01 Jan 2024 00:00:00 UTC\nSHA256:\n %x %d Packages\n", sha256.Sum256(index), len(index)))

	files := dpkgFiles(t)
	for _, path := range []string{"/usr/bin/apt-get", "/usr/lib/apt/methods/http", "/usr/lib/apt/methods/store", "/usr/lib/apt/methods/copy", "/usr/lib/apt/methods/gpgv"} {
		files.addProgram(t, path, path)
	}
	files.addTree(t, "/usr/share/dpkg", "/usr/share/dpkg")
	did := s.requireAsOnAWarmBuilder(d, s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")+`
RUN mkdir -p /var/lib/dpkg/updates /var/lib/dpkg/info /etc/apt/apt.conf.d /etc/apt/preferences.d /var/log/apt && touch /var/lib/dpkg/status && ln -s /bin/true /usr/bin/ldconfig && \
    echo 'deb [trusted=yes] `+d.url+` ./' > /etc/apt/sources.list && echo 'APT::Sandbox::User root; Dpkg::Use-Pty false;' > /etc/apt/apt.conf
RUN --mount=type=cache,target=/var/cache/apt,sharing=locked --mount=type=cache,target=/var/lib/apt,sharing=locked \
    (apt-get update && apt-get install -y app)`+sayDid+`awk '/^(Hit|Get)/ {print "did", substr($1, 1, 3), $4} /^Need/ {print "did", $0}' /tmp/log && mkdir /out && cp /installed /out/{version}
`)
	require.Contains(t, strings.Join(did, "\n"), "Hit Release\nNeed to get 0 B/")
}
