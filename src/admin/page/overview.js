// Draws the response of /api/status.

import { $, button, fill, h } from "./dom.js";
import { callerLink, liftButton, quotaLink, unblockButton } from "./panel.js";
import { chart, fact, fleetGaps, formatCompact, formatCount, formatDuration, formatTime, note, refusals, state, sum, table, tag } from "./widgets.js";

/** @import { Caller, Limit, Route, Server, Status } from "./api.js" */
/** @import { Content } from "./dom.js" */
/** @typedef {[key: unknown, ...cells: Content[]]} Row */

/** A longer table shows this many rows until the operator asks for all. */
const MAX_ROWS = 25;
/** @type {Set<string>} */
const expanded = new Set();

/** @param {number[]} counts */
const perSecond = (counts) => sum(counts.slice(-5)) / Math.max(1, Math.min(5, counts.length));
/** @param {Server} server */
const isFailing = (server) => server.healthy === false || server.recent_errors > 0;

/** @param {Status} status */
export function render(status) {
  renderHealth(status);
  renderAlerts(status);
  renderTraffic(status);
  renderCallers(status);
  renderSettings(status);
  const [{ name, reload }] = status.nodes;
  fill("footer", `tidegate ${status.version} on ${name} · up ${formatDuration(status.uptime)}`, reload.time && ` · last reload ${formatTime(reload.time)}`);
}

/** @param {Status} status */
function renderHealth({ ready, store_up, fleet, nodes, upstreams }) {
  const servers = upstreams.flatMap((upstream) => upstream.servers);
  const failing = servers.filter(isFailing).length + upstreams.filter((upstream) => upstream.servers.length === 0).length;
  const unchecked = servers.filter((server) => server.healthy === null).length;
  /** @param {number} count */
  const ofServers = (count) => `${count} ${count === 1 ? "server" : "servers"}`;
  const hasFileError = nodes.some((node) => node.reload.error);
  const health = [
    ready ? state("good", "Serving") : state("bad", "Stopping"),
    failing > 0 && state("bad", `${ofServers(failing)} failing`),
    failing === 0 && unchecked > 0 && state("unknown", `${ofServers(unchecked)} not checked`),
    failing === 0 && unchecked === 0 && servers.length > 0 && state("good", `${ofServers(servers.length)} healthy`),
    store_up !== null && (store_up ? state("good", "Store up") : state("bad", "Store down")),
    fleet && !fleet.error && state(fleet.silent.length > 0 ? "bad" : "good", `${fleet.nodes} of ${fleet.nodes + fleet.silent.length} nodes`),
    hasFileError ? state("bad", "File has an error") : state("good", "File in force"),
  ];
  fill("health", health.filter(Boolean).map((item) => h("li", {}, item)));
}

/** @param {Status} status */
function renderAlerts({ nodes, fleet }) {
  /** @type {(title: string, text: string) => Element} */
  const alert = (title, text) => h("div", { class: "card" }, h("h3", { class: "bad" }, title), h("pre", {}, text));
  const alerts = nodes.flatMap(({ name, reload, sources }) => {
    const where = nodes.length > 1 ? ` on ${name}` : "";
    return [
      reload.error && alert(`The reload at ${formatTime(reload.time)} failed${where}, so the last good file is in force`, reload.error),
      reload.needs_restart.length > 0 && alert(`These settings wait for a restart${where}`, reload.needs_restart.join(", ")),
      ...sources.map(({ name: source, confirmed, error }) => {
        const copy = confirmed ? `its copy of ${formatTime(confirmed)} is in force` : "there is no copy of it";
        return error && alert(`${source} cannot be used${where}, and ${copy}`, error);
      }),
    ];
  });
  const gaps = fleetGaps(fleet);
  fill("alerts", gaps.length > 0 && alert("These figures lack part of the fleet", gaps.join("\n")), alerts);
}

/** @param {Status} status */
function renderTraffic({ totals, routes, routes_matching, connections }) {
  const allowed = perSecond(totals.allowed);
  const refused = perSecond(totals.refused);
  const figures = {
    "Allowed per second": formatCompact(allowed),
    "Refused per second": h("span", { class: refused ? "refused" : "" }, formatCompact(refused)),
    "Share refused": `${formatCompact(refused ? (100 * refused) / (allowed + refused) : 0)}%`,
    "Requests in 5 min": formatCount(sum(totals.allowed) + sum(totals.refused)),
    Connections: formatCount(connections),
  };
  fill("totals", Object.entries(figures).map(([name, value]) => fact(name, value, { class: "card" })));
  document.title = refused ? `${formatCompact(refused)}/s refused · tidegate` : "tidegate";
  /** @param {Route} route */
  const isWorthShowing = (route) => route.name !== "unmatched" || sum(route.allowed) + sum(route.refused) > 0;
  const seconds = Math.max(60, totals.allowed.length);
  fill("window", `requests per second, last ${formatDuration(seconds)}`);
  fill("routes", routes.filter(isWorthShowing).map((route) => routeCard(route, seconds)));
  const isCut = routes_matching > routes.length;
  fill(
    "routes-note",
    isCut && note(`These are the ${routes.length} busiest of ${formatCount(routes_matching)} routes. Filter by name to find any other.`),
    routes_matching === 0 && note("No route has that in its name."),
  );
}

/**
 * @param {Route} route
 * @param {number} seconds
 */
function routeCard({ name, limits, allowed, refused }, seconds) {
  const label = `${name}: ${sum(allowed)} allowed and ${sum(refused)} refused`;
  const { drawing, peak } = chart(allowed, refused, seconds, label);
  const limitedBy = limits.length > 0 ? `under ${limits.join(", ")}` : "no limit";
  const refusing = perSecond(refused) > 0 && h("span", { class: "refused" }, ` + ${formatCompact(perSecond(refused))} refused`);
  const isActive = sum(allowed) + sum(refused) > 0;
  const scale = isActive ? `peak ${formatCompact(peak)}/s` : "no traffic";
  return h(
    "article", { class: "card", "data-key": name },
    h("div", { class: "heading" }, h("h3", {}, name), h("span", { class: "number" }, `${formatCompact(perSecond(allowed))}/s`, refusing)),
    isActive && drawing,
    h("div", { class: "heading" }, h("small", {}, limitedBy), h("small", { class: "number" }, scale)),
  );
}

/**
 * Fills a table. One with no rows and no `empty` text is hidden, with its section.
 * @param {string} id
 * @param {string[]} headings
 * @param {Row[]} rows
 * @param {string} [empty]
 */
function fillTable(id, headings, rows, empty) {
  const isCut = rows.length > MAX_ROWS && !expanded.has(id);
  const expand = () => {
    expanded.add(id);
    fillTable(id, headings, rows, empty);
  };
  const more = isCut && button(`Show all ${formatCount(rows.length)}`, expand, { class: "link more" });
  fill(id, table(headings, isCut ? rows.slice(0, MAX_ROWS) : rows, empty ?? ""), more);
  $(id).closest("section")?.toggleAttribute("hidden", rows.length === 0 && !empty);
}

/** @param {Status} status */
function renderCallers(status) {
  /** @type {(entry: Caller) => Row} */
  const callerRow = (entry) => [
    [entry.limit, entry.caller, entry.as],
    [callerLink(entry), entry.anonymous && tag("anonymous")], entry.limit, formatCount(entry.allowed), refusals(entry.refused), formatTime(entry.last_refused),
  ];
  const headings = ["Caller", "Limit", "#Allowed", "#Refused", "#Last refused"];
  const hasShadow = status.limits.some((limit) => limit.shadow);
  fillTable("most_refused", headings, status.most_refused.map(callerRow), "Nobody has been refused.");
  fillTable("busiest", headings, status.busiest.map(callerRow), "No request has been counted.");
  fillTable("shadow_refused", headings, status.shadow_refused.map(callerRow), hasShadow ? "Nobody, so far." : undefined);
  $("partial").hidden = !status.partial;

  fillTable("blocks", ["Address", "Until", "#"], status.blocks.map(({ address, until, node }) =>
    [[address, node], [address, node && tag(`only on ${node}`)], formatTime(until), unblockButton(address)]), "No address is blocked.");
  fillTable("bans", ["Caller", "Limit", "Until", "#"], status.bans.map((ban) =>
    [ban.id, [callerLink(ban), ban.shadow && tag("shadow")], ban.limit, formatTime(ban.until), liftButton(ban.id)]));
  const isCut = status.bans_in_force > status.bans.length;
  fill("bans-count", isCut && `the ${status.bans.length} last to end, of ${formatCount(status.bans_in_force)}; search for any other`);
  fillTable("crawlers", ["Crawler", "#Allowed", "#Refused"], status.crawlers.map(({ crawler, standing, allowed, refused }) =>
    [[crawler, standing], [crawler, standing !== "verified" && tag(standing)], formatCount(allowed), refusals(refused)]));
  fillTable("models", ["Model", "Route", "#Calls", "#Estimated", "#Input", "#Cached", "#Output"], status.models.map((row) =>
    [[row.route, row.model], row.model, row.route, ...[row.calls, row.estimated, row.input_tokens, row.cached_tokens, row.output_tokens].map(formatCount)]));
}

/** @param {Status} status */
function renderSettings({ limits, upstreams, nodes, fleet }) {
  fillTable("limits", ["Limit", "Rate", "Per", "Algorithm", "#Allowed", "#Refused"], limits.map(limitRow), "The file has no limit.");
  fillTable("quotas", ["Limit", "Rate", "#"], limits.filter((limit) => limit.keeps_usage).map(({ name, rate }) => [name, name, rate, quotaLink(name)]));
  // Those that need attention come first, so that a long table hides none of them.
  const servers = upstreams.flatMap(({ name, servers: own }) => (own.length > 0 ? own : [null]).map((server) => ({ name, server })));
  const failing = servers.filter(({ server }) => !server || isFailing(server));
  fillTable("upstreams", ["Upstream", "Server", "State"], [...new Set([...failing, ...servers])].map(({ name, server }) =>
    [[name, server?.address], name, server?.address ?? "–", serverState(server)]), "The file has no upstream.");
  fillTable("nodes", ["Node", "Version", "Up", "#Connections"], (fleet ? nodes : []).map(({ name, version, uptime, ready, connections }, index) =>
    [index, [name, !ready && tag("stopping")], version, formatDuration(uptime), formatCount(connections)]));
}

/** @type {(limit: Limit) => Row} */
function limitRow(limit) {
  const others = Object.entries(limit.anonymous ? { anonymous: limit.anonymous, ...limit.plans } : limit.plans);
  return [
    limit.name,
    [limit.name, limit.shadow && tag("shadow"), limit.shared && tag("shared")],
    [limit.rate, others.length > 0 && h("small", {}, ` · ${others.map((pair) => pair.join(" ")).join(" · ")}`)],
    limit.per.join(", ") || "everyone", limit.algorithm, formatCount(limit.allowed), refusals(limit.refused),
  ];
}

/** @param {Server | null} server */
function serverState(server) {
  if (!server) return state("bad", "not resolved");
  if (!isFailing(server)) return server.healthy ? state("good", "healthy") : state("unknown", "not checked");
  const { healthy, recent_errors, last_error } = server;
  const errors = `${formatCount(recent_errors)} ${recent_errors === 1 ? "error" : "errors"} in the last minute`;
  return [state("bad", healthy === false ? "unhealthy" : errors), last_error && note(`${formatTime(last_error.time)}: ${last_error.cause}`)];
}
