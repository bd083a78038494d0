import {spawnSync} from 'node:child_process';

/** Where the daemon appends a line for each build, inside its container. */
export const summaryFile = '/tmp/lazylayer-summary.jsonl';

/**
 * What the action's post step needs to know about the builder.
 * @typedef {object} Builder
 * @property {string} name
 * @property {Container} [container] set once a builder with the docker-container driver is running
 * @property {number} earlierBuilds the number of summaries that earlier jobs left in the container
 */

/** @typedef {{name: string, endpoint: string}} Container */

/**
 * Runs docker without a shell, and returns its output. On failure, it throws the last line of stderr.
 * @param {string[]} args
 * @param {{isShown?: boolean}} options
 */
export function docker(args, {isShown = false} = {}) {
  const result = spawnSync('docker', args, {encoding: 'utf8', maxBuffer: 256 << 20});
  if (result.error) {
    throw new Error(`docker cannot be run: ${result.error.message}`);
  }
  if (isShown) {
    process.stdout.write(result.stderr + result.stdout);
  }
  if (result.status !== 0) {
    throw new Error(result.stderr.trim().split('\n').at(-1) || `docker ${args[0]} has failed`);
  }
  return result.stdout;
}

/** @param {string[]} args */
export function succeeds(args) {
  return spawnSync('docker', args, {stdio: 'ignore'}).status === 0;
}

/**
 * Returns the flags that connect docker to the engine that runs a container.
 * @param {Container} container
 */
export function engineOf({endpoint}) {
  return [endpoint.includes('://') ? '--host' : '--context', endpoint];
}

/**
 * Returns a line of JSON for each build.
 * @param {Container} container
 */
export function readSummaries(container) {
  return docker([...engineOf(container), 'exec', container.name, 'cat', summaryFile]).split('\n').filter(line => line !== '');
}
