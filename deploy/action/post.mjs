// Runs when the job ends. The job's builds are over by then, so errors here are only warnings.

import {docker, engineOf, readSummaries} from './docker.mjs';
import {append, isOn, report} from './runner.mjs';
import {render} from './summary.mjs';

/** @param {import('./docker.mjs').Builder} builder */
function writeSummary({container, earlierBuilds}) {
  const builds = container && isOn('job-summary', true) ? readSummaries(container).slice(earlierBuilds) : [];
  if (builds.length > 0) {
    append('GITHUB_STEP_SUMMARY', render(builds.map(line => JSON.parse(line))));
  }
}

/** @param {import('./docker.mjs').Builder} builder */
function showLog({container}) {
  if (container && process.env.RUNNER_DEBUG === '1') {
    docker([...engineOf(container), 'logs', container.name], {isShown: true});
  }
}

/** @param {import('./docker.mjs').Builder} builder */
function remove({name}) {
  if (isOn('cleanup', true)) {
    docker(['buildx', 'rm', ...(isOn('keep-state', false) ? ['--keep-state'] : []), name], {isShown: true});
  }
}

const saved = process.env.STATE_builder;
for (const step of saved ? [writeSummary, showLog, remove] : []) {
  try {
    step(JSON.parse(saved ?? ''));
  } catch (error) {
    report('warning', error);
  }
}
