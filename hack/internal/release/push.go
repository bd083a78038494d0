package main

import (
	"log"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var finalVersion = regexp.MustCompile(`^(v\d+)\.\d+\.\d+$`)

// push uploads each image, tagged with every ref by which a workflow can name the action. The action finds its image
// by that ref.
func push(o options) error {
	commit, err := harness.Output(exec.Command("git", "rev-parse", "HEAD"))
	if err != nil {
		return err
	}
	names := []string{o.version, strings.TrimSpace(commit)}
	if final := finalVersion.FindStringSubmatch(o.version); final != nil {
		names = append(names, final[1], "latest")
	}
	for _, name := range names {
		for _, f := range flavors {
			// A repository name must be lowercase, but its owner's name on GitHub may not be.
			target := strings.ToLower(o.repository) + ":" + name + "-" + f.name
			log.Print("pushing ", target)
			command := exec.Command("skopeo", "--insecure-policy", "copy", "--all", "--preserve-digests", "--retry-times=3", "oci-archive:"+filepath.Join(o.dir, f.fileName(o.version)), "docker://"+target)
			if _, err := harness.Output(command); err != nil {
				return err
			}
		}
	}
	return nil
}
