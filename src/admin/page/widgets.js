// Numbers and times as people read them, and the pieces that the page is built from.

import { h } from "./dom.js";

/** @import { Attributes, Content } from "./dom.js" */
/** @import { Fleet } from "./api.js" */

/** @type {[number, string][]} */
const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
const counts = new Intl.NumberFormat();
const compactCounts = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
/** @param {number} count */
export const formatCount = (count) => counts.format(count);
/** @param {number} count */
export const formatCompact = (count) => compactCounts.format(count);
/** @param {string[]} values */
export const callerName = (values) => values.filter(Boolean).join(" · ") || "everyone";

/**
 * A time of day, with its date unless that is today.
 * @param {string | number | null} time
 */
export function formatTime(time) {
  if (!time) return "–";
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/**
 * The largest unit that fits, and the next: "2 d 12 h".
 * @param {number} seconds
 */
export function formatDuration(seconds) {
  const first = UNITS.findIndex(([length]) => seconds >= length);
  if (first < 0) return "0 s";
  const parts = [];
  let rest = seconds;
  for (const [length, unit] of UNITS.slice(first, first + 2)) {
    if (rest >= length) parts.push(`${Math.floor(rest / length)} ${unit}`);
    rest %= length;
  }
  return parts.join(" ");
}

/** @type {(quality: "good" | "bad" | "unknown", text: string) => Element} */
export const state = (quality, text) => h("span", { class: `state ${quality}` }, text);
/** @param {string} text */
export const tag = (text) => h("span", { class: "tag" }, text);
/** @param {number} count */
export const refusals = (count) => h("span", { class: count ? "refused" : "" }, formatCount(count));
/** @type {(name: string, value: Content, attributes?: Attributes) => Element} */
export const fact = (name, value, attributes = {}) => h("div", { "data-key": name, ...attributes }, h("dt", {}, name), h("dd", {}, value));
/** @param {string} text */
export const note = (text) => h("p", { class: "note" }, text);

/**
 * What a view of the fleet lacks, one sentence for each gap.
 * @param {Fleet | undefined} fleet
 */
export function fleetGaps(fleet) {
  const gaps = fleet?.silent.map(({ name, reason }) => `${name} is left out: ${reason}.`) ?? [];
  return fleet?.error ? [`This is only one node, since ${fleet.error}.`, ...gaps] : gaps;
}

/**
 * Stacked bars, the newest at the right edge.
 * @param {number[]} allowed
 * @param {number[]} refused
 * @param {number} width How many bars there is room for.
 * @param {string} label
 */
export function chart(allowed, refused, width, label) {
  const totals = allowed.map((count, index) => count + refused[index]);
  const peak = Math.max(1, ...totals);
  /** @type {(name: string, lows: number[], highs: number[]) => Element} */
  const area = (name, lows, highs) => {
    const bars = highs.map((high, index) => {
      const [bottom, top] = [lows[index] ?? 0, high].map((count) => (100 - (100 * count) / peak).toFixed(1));
      return bottom === top ? "" : `M${width - highs.length + index} ${bottom}V${top}h1V${bottom}z`;
    });
    return h("path", { class: name, d: bars.join("") });
  };
  const attributes = { class: "chart", viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return { drawing: h("svg", attributes, area("allowed", [], allowed), area("refused", allowed, totals)), peak };
}

/**
 * A heading that starts with # marks a column of numbers or buttons, which is aligned to the right.
 * @param {string[]} headings
 * @param {[key: unknown, ...cells: Content[]][]} rows
 * @param {string} empty
 */
export function table(headings, rows, empty) {
  if (rows.length === 0) return note(empty);
  const labels = headings.map((heading) => heading.replace("#", ""));
  /** @type {(name: string, index: number, content: Content) => Element} */
  const cell = (name, index, content) => h(name, { class: headings[index].startsWith("#") ? "number" : "", "data-label": labels[index] }, content);
  const head = h("tr", {}, labels.map((label, index) => cell("th", index, label)));
  const body = rows.map(([key, ...cells]) => h("tr", { "data-key": JSON.stringify(key) }, cells.map((content, index) => cell("td", index, content))));
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}
