// Starts a buildx builder with our image. The daemon upgrades cache exports that name no compression, so the
// workflow's later steps need no change.

import {randomUUID} from 'node:crypto';

import {createArguments} from './create.mjs';
import {docker, readSummaries, succeeds} from './docker.mjs';
import {input, isOn, report, set} from './runner.mjs';

const otherBuildx = 'run docker/setup-buildx-action with "driver: docker" before this step';

/** @param {string} driver */
function checkInputs(driver) {
  if (driver !== 'docker-container' && driver !== 'kubernetes') {
    throw new Error(`driver: ${JSON.stringify(driver)} cannot run our daemon; docker-container and kubernetes can`);
  }
  if (isOn('keep-state', false) && (driver !== 'docker-container' || input('name') === '')) {
    throw new Error('keep-state needs the driver docker-container, and a name by which the next job finds the state');
  }
  if (input('append') !== '') {
    throw new Error('append is not supported; add nodes with "docker buildx create --append" in a later step');
  }
  // GitHub only warns of an unknown input, and a mistyped exclusion would exclude nothing.
  const mistyped = Object.keys(process.env).find(key => /^INPUT_(?!CACHE-MOUNTS(-EXCLUDE)?$).*(MOUNT|EXC?LU)/.test(key));
  if (mistyped) {
    throw new Error(`${JSON.stringify(mistyped.slice('INPUT_'.length).toLowerCase())} is neither cache-mounts nor cache-mounts-exclude`);
  }
  if (input('version') !== '') {
    report('warning', `version has no effect; for another buildx than the runner's, ${otherBuildx}`);
  }
  // Validate these inputs now, because the post step reads them and must not be the one that rejects them.
  isOn('cleanup', true);
  isOn('job-summary', true);
}

/**
 * Reads the first node from what `buildx inspect` prints.
 * @param {string} text
 */
function nodeOf(text) {
  const nodes = text.slice(text.indexOf('\nNodes:'));
  const field = (/** @type {string} */ name) => new RegExp(`^${name}: *(.*)$`, 'm').exec(nodes)?.[1]?.trim() ?? '';
  if (field('Status') !== 'running') {
    throw new Error(`the builder has not started: ${field('Error') || field('Status')}`);
  }
  // buildx marks the explicitly requested platforms with a star.
  const all = field('Platforms').split(', ');
  const preferred = all.filter(platform => platform.endsWith('*')).map(platform => platform.slice(0, -1));
  return {
    name: field('Name'), endpoint: field('Endpoint'), status: field('Status'), buildkit: field('BuildKit version'),
    'buildkitd-flags': field('BuildKit daemon flags'), platforms: (preferred.length > 0 ? preferred : all).join(','),
  };
}

function main() {
  const driver = input('driver') || 'docker-container';
  const name = input('name') || `builder-${randomUUID()}`;
  checkInputs(driver);
  const args = createArguments(name, driver);
  const isUsed = isOn('use', true);
  if (!succeeds(['buildx', 'version'])) {
    throw new Error(`this runner has no "docker buildx"; to install it, ${otherBuildx}`);
  }
  const exists = input('name') !== '' && succeeds(['buildx', 'inspect', '--builder', name]);
  if (!exists) {
    docker(['buildx', 'create', ...args]);
  }
  /** @type {import('./docker.mjs').Builder} */
  const builder = {name, earlierBuilds: 0};
  set('GITHUB_STATE', 'builder', JSON.stringify(builder)); // so that a failed start is cleaned up too
  if (isUsed) {
    docker(['buildx', 'use', name]);
  }
  const node = nodeOf(docker(['buildx', 'inspect', '--bootstrap', '--builder', name], {isShown: true}));
  if (driver === 'docker-container') {
    const container = {name: `buildx_buildkit_${node.name}`, endpoint: node.endpoint};
    try {
      set('GITHUB_STATE', 'builder', JSON.stringify({name, container, earlierBuilds: readSummaries(container).length}));
    } catch {
      report('warning', `the builder ${name} does not run our daemon, so its builds are not lazy; ${exists ? 'it was there before this step' : 'check its image'}`);
    }
  }
  for (const [key, value] of Object.entries({name, driver, platforms: node.platforms, nodes: JSON.stringify([node], null, 2)})) {
    set('GITHUB_OUTPUT', key, value);
  }
}

try {
  main();
} catch (error) {
  report('error', error);
  process.exitCode = 1;
}
