// Helpers for talking to GitHub's runner. The action has no dependencies, so that the repository need not contain
// bundled code.

import {randomUUID} from 'node:crypto';
import {appendFileSync} from 'node:fs';

/** @param {string} name */
export function input(name) {
  return (process.env[`INPUT_${name.toUpperCase()}`] ?? '').trim();
}

/** @param {string} name */
export function lines(name) {
  return input(name).split(/[\r\n]+/).map(line => line.trim()).filter(line => line !== '');
}

/**
 * Reads a boolean input. Like the daemon, it accepts YAML's words for true and false.
 * @param {string} name
 * @param {boolean} fallback the value for an empty input, such as one from an unset variable
 */
export function isOn(name, fallback) {
  const text = input(name);
  if (!/^(true|on|yes|1|false|off|no|0|)$/i.test(text)) {
    throw new Error(`${name}: ${JSON.stringify(text)} is neither true nor false`);
  }
  return text === '' ? fallback : /^(true|on|yes|1)$/i.test(text);
}

/**
 * @param {'GITHUB_OUTPUT' | 'GITHUB_STATE' | 'GITHUB_STEP_SUMMARY'} file
 * @param {string} text
 */
export function append(file, text) {
  const path = process.env[file];
  if (!path) {
    throw new Error(`${file} is not set: this runs only as an action`);
  }
  appendFileSync(path, text);
}

/**
 * @param {'GITHUB_OUTPUT' | 'GITHUB_STATE'} file
 * @param {string} name
 * @param {string} value
 */
export function set(file, name, value) {
  const end = randomUUID();
  append(file, `${name}<<${end}\n${value}\n${end}\n`);
}

/**
 * @param {'warning' | 'error'} level
 * @param {unknown} what
 */
export function report(level, what) {
  const text = what instanceof Error ? what.message : String(what);
  console.log(`::${level}::lazylayer: ${text.replace(/[%\r\n]/g, encodeURIComponent)}`);
}
