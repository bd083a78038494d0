package sequences

// This file generates the jobs of a team, its commits and its failures.
//
// A cache forgets some things on purpose, which a kept disk remembers. So a file never gets an earlier content back,
// two contexts share no file, and a sequence has fewer than the 16 builds that a cache keeps for one job.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

const (
	teamBuilds = 10
	// contextSpacing is added to the versions of a context's files, once for each context before it.
	contextSpacing = 1000
)

var teamCache = cache{registryCache, "team"}

// job is a build that a team repeats.
type job struct {
	name           string
	project        *project
	target, flavor string
	context        int
}

// team is a planner with several jobs. The planner's project is the first job's.
type team struct {
	planner
	jobs []job
	// bugs has, for each project, the step that its code makes fail.
	bugs   map[*project]string
	builds int
}

func newTeamSequence(seed uint64) sequence {
	d := dice{rand.New(rand.NewPCG(seed, 2))}
	t := &team{planner: planner{dice: d, project: newTeamProject(d)}, bugs: map[*project]string{}}
	t.addJobs(seed)
	first := t.project.source()
	for _, i := range d.Perm(len(t.jobs)) {
		t.run(t.jobs[i])
	}
	for t.builds < teamBuilds {
		t.run(oneOf(d, t.jobs...))
	}
	return sequence{seed, first, t.actions, "TestSequencesOfATeam"}
}

// newTeamProject returns a project with at least two stages. The first and some others fetch dependencies.
func newTeamProject(d dice) *project {
	p := newProject(d, false)
	for len(p.stages) < 2 {
		p = newProject(d, false)
	}
	for i, s := range p.stages {
		if s.from != "scratch" && (i == 0 || d.percent(60)) {
			s.addFetchAndTest(oneOf(d, "deps", "deps", "deps-"+s.name))
		}
	}
	// Random stages often do not use each other, and then a job would have no step that fetches.
	last := p.stages[len(p.stages)-1]
	last.addCopy("--from=s0 /out")
	return p
}

func (s *stage) addCopy(from string) (path string) {
	path = "/copy-" + s.nextName()
	s.instructions = append(s.instructions, instruction{text: "COPY " + from + " " + path})
	return path
}

// addFetchAndTest adds a step that puts a file in a cache mount, and a test that fails without that file.
// The file is named after the first step's output, so no other run of that step provides it.
func (s *stage) addFetchAndTest(mountID string) {
	run := "RUN --mount=type=cache,target=/deps,id=" + mountID
	s.instructions = append(s.instructions, instruction{text: "USER 0"})
	dependencies, fetch := s.addCopy(dependencyFile), s.nextName()
	fetched := fmt.Sprintf(`"/deps/$(cat /out/%s/file)"`, fetch)
	s.instructions = append(s.instructions, instruction{text: run, step: fetch, after: " && cat " + dependencies + " > " + fetched})

	s.instructions = append(s.instructions, instruction{text: "ARG FLAVOR"})
	code, test := s.addCopy(codeFile), s.nextName()
	after := fmt.Sprintf(" && cat %s > /out/%s/linked-$FLAVOR", fetched, test)
	after += fmt.Sprintf(` && case "$(cat %s)" in *%s) exit %s;; esac`, code, test, plannedExit)
	s.instructions = append(s.instructions, instruction{text: run, step: test, after: after})
}

func (i instruction) isTest() bool { return strings.Contains(i.after, `cat "/deps/`) }

// addJobs makes three or four jobs. Any two consecutive seeds have all four kinds of difference between them.
func (t *team) addJobs(seed uint64) {
	lastStage := func(p *project) string { return p.stages[len(p.stages)-1].name }
	other := newTeamProject(t.dice)
	main := job{name: "main", project: t.project, target: lastStage(t.project)}
	byTarget := job{name: "other target", project: t.project, target: "s0"}
	byArgument := job{name: "other argument", project: t.project, target: main.target, flavor: "b"}
	byDockerfile := job{name: "other Dockerfile", project: other, target: lastStage(other), context: 1}
	// Only the first stage is sure to copy nothing that is the same in both contexts.
	byContext := job{name: "other context", project: t.project, target: "s0", context: 2}

	t.jobs = []job{main, byArgument, byDockerfile, byTarget}
	if seed%2 == 0 {
		t.jobs = []job{main, byTarget, byContext, oneOf(t.dice, byArgument, byDockerfile)}
	}
	t.jobs = t.jobs[:3+t.IntN(2)]
}

// run plays one turn of a job: perhaps a commit, perhaps a failure and its fix, and then a build that succeeds.
func (t *team) run(j job) {
	if t.builds > 0 && t.percent(70) {
		t.commit(j.project)
	}
	if steps := j.breakableSteps(); len(steps) > 0 && t.percent(35) {
		t.failAndFix(j, oneOf(t.dice, steps...))
	}
	t.addJobBuild(j)
}

func (t *team) commit(p *project) {
	switch {
	case t.percent(40):
		t.addEdit(p, p.change(codeFile))
	case t.percent(35):
		t.addEdit(p, p.change(dependencyFile))
	default:
		t.addEdit(p, p.edit())
	}
}

func (p *project) change(file string) string {
	p.versions[slices.Index(contextFiles[:], file)]++
	return "change " + file + " in the context"
}

func (t *team) addEdit(p *project, change string) {
	if p != t.project {
		change += ", for the other Dockerfile"
	}
	t.actions = append(t.actions, action{kind: edit, change: change})
}

// failAndFix breaks a step, builds the job and perhaps one more, and repairs the step.
func (t *team) failAndFix(j job, step *instruction) {
	p, working := j.project, step.after
	isInCode := step.isTest() && t.percent(70)
	if isInCode {
		t.bugs[p] = step.step
		t.addEdit(p, p.change(codeFile)+" so that "+step.step+" fails")
	} else {
		step.after += " && exit " + plannedExit
		t.addEdit(p, "make step "+step.step+" fail")
	}
	t.addJobBuild(j)
	if next := oneOf(t.dice, t.jobs...); t.percent(50) && (next.project != p || next.stopsCleanlyAt(step.step)) {
		t.addJobBuild(next)
	}
	t.bugs[p], step.after = "", working
	switch {
	case isInCode:
		t.addEdit(p, p.change(codeFile)+" so that "+step.step+" passes")
	case t.percent(50):
		t.addEdit(p, "revert step "+step.step)
	default:
		step.version++
		t.addEdit(p, fmt.Sprintf("fix step %s as v%d", step.step, step.version))
	}
}

// breakableSteps returns the job's RUN steps that may be made to fail.
func (j job) breakableSteps() (steps []*instruction) {
	graph := j.project.source().steps
	for _, s := range j.project.stages {
		for _, step := range s.steps() {
			if slices.Contains(graph[j.target].needs(), graph[step.step].label) && j.stopsCleanlyAt(step.step) {
				steps = append(steps, step)
			}
		}
	}
	return steps
}

// stopsCleanlyAt reports whether nothing of the job can run beside a step. A failure cancels such steps at a moment
// that differs between daemons. A COPY --link does not wait for the step below it.
func (j job) stopsCleanlyAt(name string) bool {
	graph := j.project.source().steps
	failing, needed := graph[name], graph[j.target].needs()
	if !slices.Contains(needed, failing.label) {
		return true
	}
	unfinished := without(needed, failing.needs())
	for _, step := range graph {
		if step == nil || !slices.Contains(unfinished, step.label) {
			continue
		}
		if !slices.Contains(step.needs(), failing.label) || strings.Contains(step.label, "--link") {
			return false
		}
	}
	return true
}

func (t *team) addJobBuild(j job) {
	if t.builds++; t.builds > 1 {
		t.add(freshState)
	}
	s := j.project.source()
	s.bug = t.bugs[j.project]
	for i := range s.versions {
		s.versions[i] += j.context * contextSpacing
	}
	r := request{
		target: j.target, flavor: j.flavor, output: output{kind: tarOutput}, imports: []cache{teamCache},
		export: &export{cache: teamCache, mode: "max", compression: chunked, withMounts: true, merges: true},
	}
	t.actions = append(t.actions, action{kind: build, change: j.name + ": ", builds: []request{r}, source: s})
}
