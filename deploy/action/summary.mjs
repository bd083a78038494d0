// Renders the daemon's summaries as a block of HTML, because GitHub does not interpret Markdown inside one.

/** @typedef {{bytes: number, requests: number, waitedSeconds: number}} Cost */
/** @typedef {Cost & {id: string, way: string, size: number, sentBytes: number}} CacheMount */
/** @typedef {{name: string, cause?: string}} Step */
/**
 * @typedef {object} Summary
 * @property {number} seconds
 * @property {boolean} succeeded
 * @property {Record<string, number>} ways
 * @property {Cost} total
 * @property {{size: number}[]} layers
 * @property {string[]} fallbacks
 * @property {CacheMount[]} [cacheMounts]
 * @property {Step[]} [steps]
 */

// GitHub drops a summary of more than 1 MiB.
const maxLength = 900_000;
const maxNotes = 20;
const maxTextLength = 400;

/**
 * Keeps a name from a build or a layer from becoming markup, a link or a mention.
 * @param {string} text
 */
function literal(text) {
  const codeOf = (/** @type {string} */ character) => character.codePointAt(0) ?? 0;
  const visible = text.slice(0, maxTextLength).replace(/[\p{C}\p{Zl}\p{Zp}]/gu, character => `\\u{${codeOf(character).toString(16)}}`);
  return `<code>${visible.replace(/[^A-Za-z0-9 ]/gu, character => `&#${codeOf(character)};`)}</code>`;
}

/** @param {number} bytes */
function size(bytes) {
  const units = ['B', 'kB', 'MB', 'GB', 'TB'];
  const rounded = Number(bytes.toPrecision(3));
  const power = Math.min(Math.floor((String(rounded).length - 1) / 3), units.length - 1);
  return `${rounded / 1000 ** power} ${units[power]}`;
}

/** @param {Summary} build */
function notesOf(build) {
  const mounts = (build.cacheMounts ?? []).map(mount =>
    `cache mount ${literal(mount.id)}: ${mount.way}, ${size(mount.size)}; fetched ${size(mount.bytes)}, sent ${size(mount.sentBytes)}`);
  const misses = (build.steps ?? []).flatMap(step => step.cause ? [`${literal(step.name)} was not cached: ${literal(step.cause)}`] : []);
  const notes = [...misses, ...mounts, ...build.fallbacks.map(literal)];
  return notes.length > maxNotes ? [...notes.slice(0, maxNotes), `and ${notes.length - maxNotes} more`] : notes;
}

/**
 * @param {Summary} build
 * @param {number} position
 */
function rowOf(build, position) {
  const ways = Object.entries(build.ways).map(([way, count]) => `${count} ${way}`).join(', ');
  const whole = [...build.layers, ...(build.cacheMounts ?? []).filter(mount => mount.way !== 'empty')].reduce((sum, part) => sum + part.size, 0);
  const cells = [
    position + 1, `${build.succeeded ? 'succeeded' : 'failed'} in ${build.seconds.toFixed(1)} s`, ways || 'none',
    `${size(build.total.bytes)} of ${size(whole)}`, `${build.total.waitedSeconds.toFixed(1)} s`, notesOf(build).join('<br>'),
  ];
  return `<tr>${cells.map(cell => `<td>${cell}</td>`).join('')}</tr>\n`;
}

/** @param {Summary[]} builds */
export function render(builds) {
  const headings = ['Build', 'Result', 'Layers', 'Fetched', 'Waited for layers', 'Notes'];
  let text = `### lazylayer\n\n<table>\n<tr>${headings.map(heading => `<th>${heading}</th>`).join('')}</tr>\n`;
  for (const [position, build] of builds.entries()) {
    const row = rowOf(build, position);
    if (text.length + row.length > maxLength) {
      return `${text}</table>\n\nThere is no room for ${builds.length - position} more builds.\n`;
    }
    text += row;
  }
  return `${text}</table>\n`;
}
