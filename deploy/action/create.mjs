// Turns the action's inputs into the arguments of `buildx create`.

import {mkdtempSync, writeFileSync} from 'node:fs';
import {tmpdir} from 'node:os';
import {join} from 'node:path';

import {summaryFile} from './docker.mjs';
import {input, isOn, lines, report} from './runner.mjs';

// These are the same default flags as in docker/setup-buildx-action.
const defaultFlags = '--allow-insecure-entitlement security.insecure --allow-insecure-entitlement network.host';

/** Returns the image of the release that the workflow names. A branch gets the latest. */
function ownImage() {
  const repository = process.env.GITHUB_ACTION_REPOSITORY || 'lazylayer/lazylayer';
  const ref = process.env.GITHUB_ACTION_REF ?? '';
  return `ghcr.io/${repository.toLowerCase()}:${/^(v\d[\w.-]*|[0-9a-f]{40})$/.test(ref) ? ref : 'latest'}-rootful`;
}

/** Returns the driver options. The user's come last, because buildx uses the last value of a repeated key. */
function driverOptions() {
  const given = lines('driver-opts');
  const own = [`image=${ownImage()}`, 'env.LAZYLAYER_UPGRADE_CACHE=on', `env.LAZYLAYER_SUMMARY_FILE=${summaryFile}`];
  if (isOn('cache-mounts', false)) {
    own.push('env.LAZYLAYER_CACHE_MOUNTS=on');
  }
  const excluded = lines('cache-mounts-exclude').join(';');
  if (excluded !== '') {
    own.push(`"env.LAZYLAYER_CACHE_MOUNTS_EXCLUDE=${excluded.replaceAll('"', '""')}"`); // buildx parses it as CSV
  }
  if (given.some(option => /(^|,)"?rootless=(1|t|true)\b/i.test(option))) {
    throw new Error('driver-opts: a pod with rootless=true gets no /dev/fuse, so its layers could not be lazy');
  }
  if (given.some(option => /(^|,)"?image=([^,]*\/)?moby\/buildkit\b/.test(option))) {
    report('warning', `driver-opts names BuildKit's own image, which is not lazy; ${ownImage()} takes its place`);
    given.push(`image=${ownImage()}`);
  }
  return [...own, ...given];
}

function configFile() {
  const text = input('buildkitd-config-inline');
  if (input('buildkitd-config') !== '' || text === '') {
    return input('buildkitd-config');
  }
  const path = join(mkdtempSync(join(process.env.RUNNER_TEMP || tmpdir(), 'lazylayer-')), 'buildkitd.toml');
  writeFileSync(path, text);
  return path;
}

/**
 * @param {string} name
 * @param {string} driver
 */
export function createArguments(name, driver) {
  const args = ['--name', name, '--driver', driver, '--buildkitd-flags', input('buildkitd-flags') || defaultFlags];
  args.push(...driverOptions().flatMap(option => ['--driver-opt', option]));
  const config = configFile();
  if (config !== '') {
    args.push('--buildkitd-config', config);
  }
  if (input('platforms') !== '') {
    args.push('--platform', input('platforms').split(/[\s,]+/).filter(platform => platform !== '').join(','));
  }
  return input('endpoint') === '' ? args : [...args, '--', input('endpoint')];
}
