// The panel at the top of the page. It shows one caller, request, search or quota, keeps that up to date,
// and has the buttons that change something.

import { api, ApiError } from "./api.js";
import { $, button, fill, h } from "./dom.js";
import { callerName, chart, fact, fleetGaps, formatCompact, formatCount, formatDuration, formatTime, note, refusals, table, tag } from "./widgets.js";

/** @import { Address, Change, Counter, Minute, Outcome, Usage } from "./api.js" */
/** @import { Content } from "./dom.js" */
/** @typedef {() => Promise<{ title: Content, content: Content[], actions?: Content }>} View */

const BLOCK_TIMES = ["10min", "1h", "1d", "7d"];
const MAX_SPENDERS = 50;

/** @type {View | null} */
let current = null;
/** @type {Element | null} */
let opener = null;
/** Numbers each drawing, so that a slow one cannot overwrite a later one. */
let drawings = 0;

/** @param {View} view */
async function open(view) {
  if (!current) opener = document.activeElement;
  current = view;
  if (!(await refreshPanel())) return;
  $("found").hidden = false;
  $("found").querySelector("h2")?.focus();
}

/** Closes the panel, and gives the focus back to what opened it. */
export function closePanel() {
  fill("notice");
  if (!current) return;
  current = null;
  $("found").hidden = true;
  if (opener instanceof HTMLElement) opener.focus();
}

/** Draws the open view again. Says whether it is still the one that is open. */
export async function refreshPanel() {
  const view = current;
  if (!view) return false;
  const drawing = ++drawings;
  /** @type {Awaited<ReturnType<View>>} */
  const { title, content, actions } = await view().catch((error) => ({ title: "That did not work", content: [h("p", {}, messageOf(error))] }));
  if (view !== current) return false;
  if (drawing === drawings || $("found").hidden) {
    const buttons = h("div", { class: "actions", "data-key": "actions" }, actions, button("Close", closePanel, { "data-key": "close" }));
    fill("found", h("h2", { tabindex: "-1" }, title), ...content, buttons);
  }
  return true;
}

/** @param {unknown} error */
const messageOf = (error) => (error instanceof ApiError ? error.message : "tidegate does not respond.");

let isChanging = false;

/**
 * Makes a change, and says how far it reached.
 * @param {() => Promise<{ text: string, complete: boolean }>} request
 */
async function change(request) {
  if (isChanging) return;
  isChanging = true;
  const { text, complete } = await request().catch((error) => ({ text: `That did not work: ${messageOf(error)}`, complete: false }));
  isChanging = false;
  fill("notice", h("p", { class: complete ? "card" : "card bad" }, text, button("Dismiss", () => fill("notice"))));
  dispatchEvent(new Event("changed"));
}

/** @type {(what: string) => (result: Change) => { text: string, complete: boolean }} */
const reached = (what) => ({ scope, complete }) => ({ text: `${what}, on ${scope}.`, complete });

/** @param {string} address */
export const unblockButton = (address) =>
  button("Unblock", () => change(() => api("POST", "unblock", { address }).then(reached(`${address} is no longer blocked`))));

/** @param {string} id */
export const liftButton = (id) =>
  button("Lift ban", () => change(() => api("POST", "unban", { id }).then(reached("The ban is lifted"))), { "data-key": "lift" });

/** @param {string} address */
function blockControls(address) {
  const id = `block-${address}`;
  const times = h("select", { id, "aria-label": `How long to block ${address}` }, BLOCK_TIMES.map((time) => h("option", time === "1h" ? { selected: "" } : {}, time)));
  const block = async () => {
    const result = await api("POST", "block", { address, for: /** @type {HTMLSelectElement} */ ($(id)).value });
    return reached(`${address} is blocked until ${formatTime(result.until)}`)(result);
  };
  return h("span", { class: "actions" }, times, button("Block", () => change(block)));
}

/** @param {Counter} counter */
export const callerLink = (counter) => button(callerName(counter.caller), () => open(callerView(counter)), { class: "link" });

/** @param {string} limit */
export const quotaLink = (limit) => button("Who spent most", () => open(quotaView(limit)), { class: "link" });

/** @param {string} text */
export const search = (text) => open(searchView(text));

/** @param {Usage} usage */
function marks({ anonymous, shadow, banned_until, addresses }) {
  const isBlocked = addresses.some((address) => address.blocked_until || address.denied);
  return [anonymous && tag("anonymous"), shadow && tag("shadow"), banned_until && tag("banned"), isBlocked && tag("blocked")];
}

/** @param {Usage} usage */
const remainingOf = ({ remaining, limit }) => (typeof limit === "number" ? `${formatCount(remaining ?? 0)} of ${formatCount(limit)}` : "–");

/**
 * @param {Counter} counter
 * @returns {View}
 */
function callerView({ limit, caller, as }) {
  const query = [["limit", limit], ...caller.map((value) => ["value", value]), ...(as ? [["as", as]] : [])];
  const reset = async () => {
    const gaps = fleetGaps((await api("POST", "reset", query)).fleet);
    return { text: [`${callerName(caller)} is reset under ${limit}.`, ...gaps].join(" "), complete: gaps.length === 0 };
  };
  return async () => {
    const usage = await api("GET", "inspect", query);
    const { activity, more_at, banned_until } = usage;
    const title = [callerName(caller), h("small", {}, `under ${limit}`), ...marks(usage)];
    if (!activity) return { title, content: [note("This caller is unlimited."), addressTable(usage.addresses)] };
    const facts = [
      fact("Rate", usage.rate),
      usage.plan && fact("Plan", usage.plan),
      ...usage.other_rates.map(({ credential, rate }) => fact(`Rate with ${credential}`, rate)),
      usage.counted_apart && fact("Each node counts alone; least is left on", usage.node),
      usage.credential && fact("Latest credential", usage.credential),
      fact("Spent", formatCount(usage.spent ?? 0)),
      fact("Remaining", remainingOf(usage)),
      more_at && fact(usage.remaining === 0 && !usage.shadow ? "Refused until" : "More at", `${formatTime(more_at)}, in ${formatDuration(usage.reset ?? 0)}`),
      banned_until && fact(usage.shadow ? "Would be banned until" : "Banned until", formatTime(banned_until)),
      fact(activity.partial ? "Allowed in the hour, at least" : "Allowed in the hour", formatCount(activity.allowed)),
      fact(usage.shadow ? "Would have been refused" : "Refused", refusals(activity.refused)),
      fact(usage.shadow ? "Last over the limit" : "Last refused", formatTime(activity.last_refused)),
    ];
    const doubt = usage.unconfirmed && note("A node cannot reach the store, so more may have been spent.");
    const resetButton = button("Reset allowance", () => change(reset), { class: "primary", "data-key": "reset" });
    return {
      title,
      content: [fleetGaps(usage.fleet).map(note), doubt, h("dl", {}, facts), lastHour(activity.minutes), addressTable(usage.addresses)],
      actions: [resetButton, usage.ban_id && liftButton(usage.ban_id)],
    };
  };
}

/** @param {Address[]} addresses */
function addressTable(addresses) {
  /** @type {(address: Address) => [string, Content, Content, Content]} */
  const row = ({ address, block, blocked_until, denied }) => {
    if (denied) return [address, address, "denied by the file", ""];
    if (block) return [address, address, `${block === address ? "" : `all of ${block} is `}blocked until ${formatTime(blocked_until)}`, unblockButton(block)];
    return [address, address, "not blocked", blockControls(address)];
  };
  return table(["Latest addresses", "State", "#"], addresses.map(row), "It has not called in the last hour, so no address is known.");
}

/** @param {Minute[]} minutes */
function lastHour(minutes) {
  const start = Math.floor(Date.now() / 60000) - 59;
  const byMinute = new Map(minutes.map((minute) => [Date.parse(minute.minute) / 60000, minute]));
  /** @param {"allowed" | "refused"} name */
  const counts = (name) => Array.from({ length: 60 }, (_, index) => byMinute.get(start + index)?.[name] ?? 0);
  const { drawing, peak } = chart(counts("allowed"), counts("refused"), 60, "Requests in each minute of the last hour");
  return h("div", {}, drawing, h("div", { class: "heading" }, h("small", {}, "an hour ago"), h("small", {}, `peak ${formatCompact(peak)}/min`)));
}

/**
 * A request, if the text is the id of one, and otherwise the counters that it leads to.
 * @param {string} text
 * @returns {View}
 */
function searchView(text) {
  /** @type {Outcome | null} */
  let outcome = null;
  return async () => {
    // The node that knows the request may not have answered before.
    outcome ??= await api("GET", "why", { id: text }).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
    if (outcome) return { title: `${text} ${outcome.verdict === "failed" ? "failed" : "was refused"}`, content: describe(outcome) };
    const { counters, cut, fleet } = await api("GET", "find", { text });
    /** @type {(usage: Usage) => [unknown, ...Content[]]} */
    const row = (usage) => [
      [usage.name, usage.caller, usage.as],
      [callerLink({ ...usage, limit: usage.name }), ...marks(usage)],
      usage.name, usage.spent === undefined ? "–" : formatCount(usage.spent), usage.rate === "unlimited" ? "unlimited" : remainingOf(usage), refusals(usage.activity?.refused ?? 0),
    ];
    const found = table(["Caller", "Limit", "#Spent", "#Remaining", "#Refused"], counters.map(row), "No caller, and no recent refusal or failure, matches.");
    return { title: `Callers like “${text}”`, content: [fleetGaps(fleet).map(note), found, cut && note("More match than are listed. Type more of the name.")] };
  };
}

/** @param {Outcome} outcome */
function describe(outcome) {
  const { limit, caller, lifts_at } = outcome;
  const facts = [
    fact("Time", formatTime(outcome.time)),
    fact("Request", `${outcome.method} ${outcome.path}`),
    fact("Route", outcome.route),
    outcome.status ? fact("Status", String(outcome.status)) : null,
    outcome.upstream && fact("Upstream", outcome.upstream),
    outcome.server && fact("Server", outcome.server),
    fact("Address", button(outcome.address, () => search(outcome.address), { class: "link" })),
    outcome.identity && fact("Credential", outcome.identity),
    limit && caller && fact("Caller", callerLink({ limit, caller, as: outcome.as })),
    outcome.anonymous && fact("Anonymous, since", outcome.anonymous),
    outcome.retry_after ? fact("Told to wait", formatDuration(outcome.retry_after)) : null,
    lifts_at && fact(Date.parse(lifts_at) > Date.now() ? "Lifts at" : "Lifted at", formatTime(lifts_at)),
    fact("Node", outcome.node),
  ];
  return [h("p", {}, `Because ${outcome.reason}.`), h("dl", {}, facts)];
}

/**
 * @param {string} limit
 * @returns {View}
 */
function quotaView(limit) {
  // The report goes through every caller, so it is fetched once.
  const report = api("GET", "usage", { limit, top: String(MAX_SPENDERS) });
  const fetched = Date.now();
  return async () => {
    const { period, until, total, callers, caller_count } = await report;
    /** @type {(entry: typeof callers[number]) => [unknown, ...Content[]]} */
    const row = ({ caller, used }) => {
      const values = Object.values(caller);
      return [caller, button(callerName(values), () => search(values[0]), { class: "link" }), formatCount(used)];
    };
    const facts = h("dl", {}, fact("Spent in all", formatCount(total)), fact("Callers", formatCount(caller_count)), fact("Renews", formatTime(until)));
    const more = caller_count > callers.length && note(`These ${callers.length} spent the most. Search for any other by name.`);
    return {
      title: [limit, h("small", {}, `in ${period}, as of ${formatTime(fetched)}`)],
      content: [facts, table(["Caller", "#Spent"], callers.map(row), "Nobody has spent anything."), more],
    };
  };
}
