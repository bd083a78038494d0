package integration

// These tests run tools that keep a store in a cache mount, and rely on its hard links, locks and shared maps.
// Three fresh builders in turn must match one stock builder that keeps its state.

import (
	"archive/zip"
	"bytes"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// didStep runs a script in a mount at /c, and turns all that it prints into "did" lines.
func didStep(script string) string {
	return "RUN --mount=type=cache,target=/c <<'EOF'\nmkdir /out; touch /out/{version}; (\nset -e; cd /c" + script +
		") > /tmp/did 2>&1\nstatus=$?; sed 's/^/did /' /tmp/did; exit $status\nEOF\n"
}

// diff-files lists each file whose inode or times differ from those in git's index.
func TestGitWorksAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addGit(t)
	did := s.requireAsOnAWarmBuilder(&downloads{}, s.pushToolchain(files.layer(t), gitEnv...)+didStep(`
test -d mirror || { git init -q --bare mirror; git init -q work; git -C work remote add origin /c/mirror; }
cd work
echo stale files: $(git diff-files --name-only)
mkdir dir{version}; seq {version}00000 > dir{version}/numbers; echo {version} >> log
test {version} = 1 || git mv dir$(({version} - 1)) moved{version}
git add .; git commit -qm 'commit {version}'; git push -q origin main
cd ..
git clone -q mirror clone{version}
test {version} != 2 || git -C mirror gc -q --prune=now
for repository in *; do git -C $repository fsck --strict; echo $repository $(git -C $repository log --format=%h); done
echo linked objects: $(find mirror/objects -type f -links +1 | wc -l)
git clone -q mirror /tmp/outside; cat /tmp/outside/log | xargs echo log:
`))
	require.Subset(t, did, []string{"stale files:", "log: 1 2 3"})
}

// In WAL mode, a second process finds new rows through a shared map. The writer is then killed, so the next builder
// must recover them from the log.
func TestSQLiteWorksAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addProgram(t, "/usr/bin/sqlite3", "/usr/bin/sqlite3")
	did := s.requireAsOnAWarmBuilder(&downloads{}, s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")+didStep(`
for mode in delete truncate wal; do
  sqlite3 -bail $mode.db <<SQL || test $mode = wal
pragma journal_mode = $mode;
pragma mmap_size = 100000000;
create table if not exists t(version, n, text);
create index if not exists i on t(n);
insert into t select {version}, value, printf('%0500d', value) from generate_series(1, 3000);
delete from t where version < {version} and n % 3 = {version} - 1;
vacuum;
begin immediate;
update t set text = 'changed by {version}' where n % 500 = 0;
.system sqlite3 $mode.db 'delete from t' 2>&1 | grep -o 'is locked'
commit;
.system sqlite3 $mode.db 'select count(*) from t where length(text) < 500'
$(test $mode != wal || echo '.system kill -9 $PPID')
SQL
done
test -s wal.db-wal
for db in *.db; do
  cp $db* /tmp; echo $db $(sqlite3 /tmp/$db 'pragma integrity_check; select count(*) from t'); sqlite3 /tmp/$db .sha3sum
done
`))
	require.Subset(t, did, []string{"is locked", "delete.db ok 6000", "truncate.db ok 6000", "wal.db ok 6000"})
}

// LMDB reads through a shared map what it writes with pwrite, and keeps its locks in another map.
func TestLMDBWorksAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	for _, path := range []string{"/usr/bin/mdb_load", "/usr/bin/mdb_dump", "/usr/bin/mdb_stat", "/usr/bin/mdb_copy"} {
		files.addProgram(t, path, path)
	}
	did := s.requireAsOnAWarmBuilder(&downloads{}, s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")+didStep(`
mkdir -p db copy{version}
{
  printf 'VERSION=3\nformat=print\ntype=btree\nmapsize=104857600\nHEADER=END\n'
  seq {version}000 $(({version}000 + 1999)) | awk '{printf " key%d\n {version}%0900d\n", $1, $1}'
  echo DATA=END
} | mdb_load db
mdb_copy -c db copy{version}
for db in *; do echo $db $(mdb_stat $db | grep Entries); mdb_dump $db | md5sum; done
`))
	require.Subset(t, did, []string{"db Entries: 4000", "copy1 Entries: 2000", "copy3 Entries: 4000"})
}

// pnpm links a project in the mount to its store, and copies to one outside.
func TestPnpmInstallsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	node, files, d := tool(t, "node"), hostFiles{}, newDownloads(t, ".tgz")
	files.addProgram(t, node, node)
	files.addTree(t, "/pnpm", filepath.Join(must(filepath.EvalSymlinks(must(host.NodeTool("pnpm"))(t)))(t), "../.."))
	pack := exec.Command("tar", "-cz", "-C", filepath.Join(node, "../../lib/node_modules/npm/node_modules"), "semver")
	d.put(t, "semver.tgz", []byte(must(harness.Output(pack))(t)))
	from := s.pushToolchain(files.layer(t), "PATH="+filepath.Dir(node)+":/bin", "HOME=/root", "CI=true",
		"npm_config_registry="+d.url, "npm_config_update_notifier=false",
		"npm_config_store_dir=/c/store", "npm_config_cache_dir=/c/cache")
	did := s.requireAsOnAWarmBuilder(d, from+didStep(`
for project in /c/app{version} /tmp/app; do
  mkdir $project; cd $project
  echo '{"name": "app", "dependencies": {"semver": "`+d.url+`/semver.tgz"}}' > package.json
  test ! -e /c/pnpm-lock.yaml || { cp /c/pnpm-lock.yaml .; offline=--offline; }
  node /pnpm/bin/pnpm.cjs install $offline --ignore-scripts > /tmp/log 2>&1 || { cat /tmp/log; exit 1; }
  cp pnpm-lock.yaml /c
  echo $project $(node -p 'require("semver").inc("{version}.0.0", "minor")') links: $(stat -c %h node_modules/semver/index.js)
done
echo files: $(stat -c %i /c/app*/node_modules/semver/index.js | sort -u | wc -l)
`))
	require.Equal(t, []string{"/c/app3 3.1.0 links: 4", "/tmp/app 3.1.0 links: 1", "files: 1"}, did)
}

func (f hostFiles) addPython(t *testing.T) {
	const python = "/usr/bin/python3"
	ask := exec.Command(python, "-c", "import os; print(os.path.dirname(os.__file__))")
	library := strings.TrimSpace(must(harness.Output(ask))(t))
	all := hostFiles{}
	all.addTree(t, library, library)
	maps.DeleteFunc(all, func(path, _ string) bool { return filepath.Ext(path) != ".py" && filepath.Ext(path) != ".so" })
	maps.Copy(f, all)
	f.addProgram(t, python, python)
}

func TestUvInstallsAsOnAWarmBuilder(t *testing.T) {
	s := newScene(t)
	uv, files := tool(t, "uv"), hostFiles{}
	files.addProgram(t, uv, uv)
	files.addProgram(t, "/usr/bin/env", "/usr/bin/env") // uv reads it to learn which C library the system has
	files.addPython(t)
	var wheel bytes.Buffer
	archive := zip.NewWriter(&wheel)
	for name, text := range map[string]string{
		"lib/__init__.py":            "def double(n): return 2 * n\n",
		"lib-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: lib\nVersion: 1.0\n",
		"lib-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"lib-1.0.dist-info/RECORD": "lib/__init__.py,,\nlib-1.0.dist-info/METADATA,,\n" +
			"lib-1.0.dist-info/WHEEL,,\nlib-1.0.dist-info/RECORD,,\n",
	} {
		must(must(archive.Create(name))(t).Write([]byte(text)))(t)
	}
	require.NoError(t, archive.Close())
	d := newDownloads(t, ".whl")
	d.put(t, "lib-1.0-py3-none-any.whl", wheel.Bytes())
	from := s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin:"+filepath.Dir(uv), "HOME=/root",
		"UV_CACHE_DIR=/c/cache", "UV_LINK_MODE=hardlink", "UV_PYTHON=/usr/bin/python3", "UV_PYTHON_DOWNLOADS=never")
	did := s.requireAsOnAWarmBuilder(d, from+didStep(`
test {version} = 1 || export UV_OFFLINE=true
uv venv -q env{version}
uv pip install -q --python env{version} --no-index `+d.url+`/lib-1.0-py3-none-any.whl
for env in env*; do echo $env $($env/bin/python -c 'import lib; print(lib.double({version}))'); done
echo links: $(stat -c %h env*/lib/*/site-packages/lib/__init__.py)
echo files: $(stat -c %i env*/lib/*/site-packages/lib/__init__.py | sort -u | wc -l)
`))
	require.Equal(t, []string{"env1 6", "env2 6", "env3 6", "links: 4 4 4", "files: 1"}, did)
}
