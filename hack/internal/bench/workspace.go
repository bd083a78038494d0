package main

// This file has a cargo workspace whose target directory is a cache mount.

import (
	"fmt"
	"strconv"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
)

const (
	// libraries counts the crates that the program depends on.
	libraries = 7
	// recordTypes is the number of types in each crate. It sets how long a crate takes to compile.
	recordTypes = 8
)

// recordCode has derived traits and generic containers, which is where rustc spends its time on real code.
const recordCode = `
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Record{n} { id: u64, name: String, tags: Vec<String>, parent: Option<u32>, bytes: [u8; {n} + 1] }

pub fn count{n}(seed: u64) -> u64 {
    let mut records: Vec<Record{n}> = (0..seed % 50 + {n}).map(|id| Record{n} {
        id: id * 7919 % 31, name: format!("record {}", id), tags: vec![seed.to_string()], parent: None, bytes: [1; {n} + 1],
    }).collect();
    records.sort();
    let ordered: std::collections::BTreeMap<_, _> = records.iter().cloned().zip(0u64..).collect();
    let distinct: std::collections::HashSet<_> = records.into_iter().collect();
    seed + format!("{:?}", ordered).len() as u64 + distinct.len() as u64
}
`

const workspaceSteps = `
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target cargo build --release --offline && cp target/release/app /app && /app
`

// workspace builds eight crates from a new checkout, after an edit to the one that no other depends on.
func (in *inputs) workspace() (measure.Workload, error) {
	base, err := in.image("rust", ocispec.ImageConfig{Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}}, rustLayers)
	dockerfile := "FROM " + base + workspaceSteps
	return measure.Workload{Name: "workspace", Dockerfile: dockerfile, Checkout: workspaceFiles, Answers: true}, err
}

func workspaceFiles(line string) map[string]string {
	const manifest = "[package]\nname = %q\nversion = \"1.0.0\"\nedition = \"2021\"\n[dependencies]\n"
	files := map[string]string{"Cargo.toml": "[workspace]\nmembers = [\"crates/*\"]\n"}
	appManifest, answer := fmt.Sprintf(manifest, "app"), "count(0)"
	for i := range libraries {
		name := fmt.Sprint("part", i)
		files["crates/"+name+"/Cargo.toml"] = fmt.Sprintf(manifest, name)
		files["crates/"+name+"/src/lib.rs"] = crateCode(i + 1)
		appManifest += fmt.Sprintf("%s = { path = \"../%[1]s\" }\n", name)
		answer = name + "::count(" + answer + ")"
	}
	files["crates/app/Cargo.toml"] = appManifest
	files["crates/app/src/main.rs"] = crateCode(0) + fmt.Sprintf(`fn main() { println!("answer {}\n%s", %s) }`, line, answer)
	return files
}

// crateCode returns a crate whose function count uses all its types. No two crates have the same code.
func crateCode(crate int) string {
	code, calls := "", "seed"
	for i := range recordTypes {
		n := strconv.Itoa(crate*recordTypes + i)
		code += strings.ReplaceAll(recordCode, "{n}", n)
		calls = "count" + n + "(" + calls + ")"
	}
	return code + "pub fn count(seed: u64) -> u64 { " + calls + " }\n"
}
