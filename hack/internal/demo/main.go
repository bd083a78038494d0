// Command demo builds a Go program after a one-line edit, on a fresh runner: once with stock BuildKit,
// and once with lazylayerd. It then pushes and runs a lazily built image.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"text/tabwriter"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const steps = `
WORKDIR /src
COPY <<'EOF' say.go
package main

import (
	"fmt"
	"net/http"
	"os"
)

var edited = http.Header{"Line": {"{line}"}}

func main() { fmt.Println(os.Args[1]) }
EOF
RUN --mount=type=cache,target=/root/.cache/go-build go build -o /bin/say say.go && say '{line}'
`

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("demo: ", err)
	}
}

func run() (err error) {
	host, err := harness.NewHost()
	if err != nil {
		return err
	}
	dir, err := host.TempDir()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, host.RemoveAll(dir)) }()
	lab, err := measure.NewLab(host, dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.Close()) }()

	log.Printf("making a base image from busybox and Go, in a registry on %s", lab.Address)
	busybox, busyboxErr := harness.BusyboxLayer()
	toolchain, toolchainErr := measure.ToolchainLayer()
	if err := errors.Join(busyboxErr, toolchainErr); err != nil {
		return err
	}
	if err := lab.Registry.PushImage("base", measure.GoSettings, busybox, toolchain); err != nil {
		return err
	}
	workload := measure.Workload{
		Name:       "demo",
		Dockerfile: "FROM " + lab.Address + "/base" + steps,
	}
	var samples [2]measure.Sample
	for i, contender := range []measure.Contender{measure.Stock, measure.LazylayerWithMounts} {
		if err := lab.Prepare(contender, workload); err != nil {
			return err
		}
		log.Printf("%s: a later build, with empty state and one changed line", contender.Name)
		if samples[i], err = lab.Time(contender, workload, 0); err != nil {
			return err
		}
	}
	if err := report(host.User, samples[0], samples[1]); err != nil {
		return err
	}
	return ship(lab, workload)
}

// ship pushes an image that was built on lazy layers, and runs it without BuildKit.
func ship(lab *measure.Lab, workload measure.Workload) error {
	const repository = "app"
	workload.Output = measure.ToRepository(repository)
	sample, err := lab.Time(measure.LazylayerWithMounts, workload, 0)
	if err != nil {
		return err
	}
	base, baseErr := lab.Registry.Manifest("base", "latest")
	image, imageErr := lab.Registry.Manifest(repository, "latest")
	if err := errors.Join(baseErr, imageErr); err != nil {
		return err
	}
	for i, layer := range base.Layers {
		if image.Layers[i].Digest != layer.Digest {
			return fmt.Errorf("the image has %s in place of the base's %s", image.Layers[i].Digest, layer.Digest)
		}
	}
	fmt.Printf("\nAnother lazy build pushed its image in %.2f s, with the base's own layers. Run with runc:\n\n", sample.Build.Seconds())
	const greeting = "hello from a lazily built image"
	output, err := lab.Host.RunImage(lab.Registry, repository, "say", greeting)
	if fmt.Print(output); err == nil && output != greeting+"\n" {
		err = errors.New("the image printed something else")
	}
	return err
}

func report(user string, eager, lazy measure.Sample) error {
	fmt.Printf("\nThat build, rootless as %s:\n\n", user)
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	row := func(name string, s measure.Sample) {
		fmt.Fprintf(table, "%s\t%.2f s\tfetched %.1f MB of a %.1f MB cache\n",
			name, s.Build.Seconds(), float64(s.Traffic.BytesDown)/1e6, float64(measure.CacheSize(s.Cache))/1e6)
	}
	row("stock BuildKit", eager)
	row("lazylayerd", lazy)
	fmt.Fprintf(table, "\n%.1f times as fast. Stock extracted every layer, and compiled every package again.\n", eager.Build.Seconds()/lazy.Build.Seconds())
	fmt.Fprintf(table, "lazylayerd found Go's build cache in the %.1f MB cache mount that it had exported, and sent %.2f MB of changes.\n",
		float64(measure.MountBytes(lazy.Cache, harness.Manifest{}))/1e6, float64(lazy.SentOfMounts)/1e6)
	return table.Flush()
}
