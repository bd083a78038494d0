import {spawnSync} from 'node:child_process';

/** Where the daemon appends a line for each build, inside its container. */
export const summaryFile = '/tmp/lazylayer-summary.jsonl';

/**
 * What the job's last step needs to know of the builder.
 * @typedef {object} Builder
 * @property {string} name
 * @property {Container} [container] is there once a builder of the container driver runs
 * @property {number} earlierBuilds counts the summaries that other jobs have left in it
 */

/** @typedef {{name: string, endpoint: string}} Container */

/**
 * Runs the client without a shell, and returns its output. An error has its last line.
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
 * Returns the flags that lead the client to a container's engine.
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
