// Everything is put into the page as a text node, since callers choose some of it.
const $ = (id) => document.getElementById(id);
const SVG = "http://www.w3.org/2000/svg";

function h(name, attributes, ...children) {
  const isDrawing = name === "svg" || name === "path";
  const element = isDrawing ? document.createElementNS(SVG, name) : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "onclick") element.addEventListener("click", value);
    else element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

/** Replaces what an element holds, and keeps the keyboard's place and the scrolling in it. */
function fill(id, ...children) {
  const next = h("div", {}, ...children);
  if (next.innerHTML === $(id).innerHTML) return;
  const focused = $(id).contains(document.activeElement) && document.activeElement.dataset.key;
  const scrolled = $(id).querySelector(".scroll")?.scrollLeft;
  $(id).replaceChildren(...next.childNodes);
  if (scrolled) $(id).querySelector(".scroll")?.scrollTo(scrolled, 0);
  if (focused) [...$(id).querySelectorAll("button")].find((button) => button.dataset.key === focused)?.focus();
}

async function api(method, path, query = []) {
  const headers = { authorization: `Bearer ${sessionStorage.token}` };
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { method, headers });
  const answer = await response.json();
  if (response.status === 401) askForToken("That is not the token.");
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const sum = (counts) => counts.reduce((total, count) => total + count, 0);
const whole = (count) => count.toLocaleString();
const short = (count) => count.toLocaleString(undefined, { notation: "compact", maximumFractionDigits: 1 });
const clock = (time) => (time ? new Date(time).toLocaleTimeString() : "–");
const perSecond = (counts) => sum(counts.slice(-5)) / Math.max(1, Math.min(5, counts.length));
const callerName = (values) => values.filter(Boolean).join(" · ") || "everyone";
const state = (isGood, text) => h("span", { class: isGood ? "state" : "state bad" }, text);
const tag = (text) => h("span", { class: "tag" }, text);
const refusals = (count) => h("span", { class: count ? "refused" : "" }, whole(count));
const fact = (name, value, attributes = {}) => h("div", attributes, h("dt", {}, name), h("dd", {}, value));

function span(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** Stacked bars, the newest at the right edge. */
function chart(allowed, refused, width, label) {
  const peak = Math.max(1, ...allowed.map((count, place) => count + refused[place]));
  const area = (name, low, high) => {
    const bar = (_, place) => {
      const [bottom, top] = [low, high].map((count) => (100 - (100 * count(place)) / peak).toFixed(1));
      return bottom === top ? "" : `M${width - allowed.length + place} ${bottom}V${top}h1V${bottom}z`;
    };
    return h("path", { class: name, d: allowed.map(bar).join("") });
  };
  const drawing = h(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    area("allowed", () => 0, (place) => allowed[place]),
    area("refused", (place) => allowed[place], (place) => allowed[place] + refused[place]),
  );
  return { drawing, peak };
}

/** A heading that starts with # is over numbers. */
function table(headings, rows, empty) {
  if (rows.length === 0) return h("p", { class: "empty" }, empty);
  const cell = (name, place, content) => h(name, headings[place].startsWith("#") ? { class: "number" } : {}, content);
  const head = h("tr", {}, headings.map((heading, place) => cell("th", place, heading.replace("#", ""))));
  const body = rows.map((row) => h("tr", {}, row.map((content, place) => cell("td", place, content))));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

function callerLink(limit, caller) {
  const key = JSON.stringify([limit, caller]);
  return h("button", { class: "link", "data-key": key, onclick: () => inspect(limit, caller) }, callerName(caller));
}

function callers(list, empty) {
  const row = ({ limit, caller, anonymous, allowed, refused, last_refused }) => [
    [callerLink(limit, caller), anonymous && tag("anonymous")], limit, whole(allowed), refusals(refused), clock(last_refused),
  ];
  return table(["Caller", "Limit", "#Allowed", "#Refused", "#Last refused"], list.map(row), empty);
}

function routeCard({ name, limits, allowed, refused }) {
  const label = `${name}: ${sum(allowed)} allowed and ${sum(refused)} refused`;
  const { drawing, peak } = chart(allowed, refused, Math.max(60, allowed.length), label);
  const refusing = perSecond(refused) > 0 && h("span", { class: "refused" }, ` + ${short(perSecond(refused))} refused`);
  const scale = sum(allowed) + sum(refused) > 0 ? `peak ${short(peak)}/s` : "no traffic";
  return h(
    "article", { class: "card" },
    h("div", { class: "heading" }, h("h3", {}, name), h("span", { class: "number" }, `${short(perSecond(allowed))}/s`, refusing)),
    drawing,
    h("div", { class: "heading" }, h("small", {}, limits.join(", ") || "no limit"), h("small", { class: "number" }, scale)),
  );
}

function limitRow(limit) {
  const others = Object.entries(limit.anonymous ? { anonymous: limit.anonymous, ...limit.plans } : limit.plans);
  return [
    [limit.name, limit.shadow && tag("shadow"), limit.shared && tag("shared")],
    [limit.rate, others.length > 0 && h("small", {}, ` · ${others.map((pair) => pair.join(" ")).join(" · ")}`)],
    limit.per.join(", ") || "everyone", limit.algorithm, whole(limit.allowed), refusals(limit.refused),
  ];
}

function render(status) {
  const { reload, routes, upstreams } = status;
  const servers = upstreams.flatMap((upstream) => upstream.servers);
  const healthy = servers.filter((server) => server.healthy).length;
  const areUpstreamsWell = healthy === servers.length && upstreams.every((upstream) => upstream.servers.length > 0);
  const health = [
    state(status.ready, status.ready ? "Serving" : "Stopping"),
    state(areUpstreamsWell, `${healthy} of ${servers.length} servers`),
    status.store_up !== null && state(status.store_up, status.store_up ? "Store up" : "Store down"),
    state(!reload.error, reload.error ? "File has a mistake" : "File in force"),
  ];
  fill("health", health.filter(Boolean).map((item) => h("li", {}, item)));
  const alert = (title, text) => h("div", { class: "card" }, h("h3", { class: "bad" }, title), h("pre", {}, text));
  fill(
    "alerts",
    reload.error && alert(`The reload at ${clock(reload.time)} failed, so the last good file is in force`, reload.error),
    reload.needs_restart.length > 0 && alert("These settings wait for a restart", reload.needs_restart.join(", ")),
  );
  const [allowed, refused] = ["allowed", "refused"].map((name) => sum(routes.map((route) => perSecond(route[name]))));
  const totals = {
    "Allowed a second": short(allowed),
    "Refused a second": h("span", { class: refused ? "refused" : "" }, short(refused)),
    "Share refused": `${short(refused ? (100 * refused) / (allowed + refused) : 0)}%`,
    Connections: whole(status.connections),
  };
  fill("totals", Object.entries(totals).map(([name, value]) => fact(name, value, { class: "card" })));
  document.title = refused ? `${short(refused)}/s refused · tidegate` : "tidegate";
  const isWorthShowing = (route) => route.name !== "unmatched" || sum(route.allowed) + sum(route.refused) > 0;
  fill("routes", routes.filter(isWorthShowing).map(routeCard));
  fill("most_refused", callers(status.most_refused, "Nobody has been refused."));
  fill("busiest", callers(status.busiest, "No request has been counted."));
  fill("shadow_refused", callers(status.shadow_refused, "Nobody, so far."));
  $("shadow").hidden = !status.limits.some((limit) => limit.shadow);
  $("partial").hidden = !status.partial;
  fill("limits", table(["Limit", "Rate", "Per", "Algorithm", "#Allowed", "#Refused"], status.limits.map(limitRow), "The file has no limit."));
  const serverRows = ({ name, servers: own }) => (own.length > 0
    ? own.map((server) => [name, server.address, state(server.healthy, server.healthy ? "healthy" : "unhealthy")])
    : [[name, "–", state(false, "not resolved")]]);
  fill("upstreams", table(["Upstream", "Server", "#State"], upstreams.flatMap(serverRows), "The file has no upstream."));
  const blockRow = ({ address, until }) => {
    const unblock = () => api("POST", "unblock", { address }).then(refresh, showFailure);
    return [address, new Date(until).toLocaleString(), h("button", { "data-key": address, onclick: unblock }, "Unblock")];
  };
  fill("blocks", table(["Address", "Until", "#"], status.blocks.map(blockRow), "No address is blocked."));
  fill("footer", `tidegate ${status.version} · up ${span(status.uptime)}`, reload.time && ` · last reload ${clock(reload.time)}`);
}

function show(title, content, ...actions) {
  const close = h("button", { onclick: hideFound }, "Close");
  $("found").replaceChildren(h("h2", { tabindex: -1 }, title), ...[content].flat(), h("div", { class: "actions" }, actions, close));
  $("found").hidden = false;
  $("found").firstChild.focus();
}

function hideFound() {
  $("found").hidden = true;
}

function showFailure(error) {
  show("That did not work", h("p", {}, error.message));
}

function lastHour(minutes) {
  const start = Math.floor(Date.now() / 60000) - 59;
  const byMinute = new Map(minutes.map((minute) => [Date.parse(minute.minute) / 60000, minute]));
  const counts = (name) => Array.from({ length: 60 }, (_, place) => byMinute.get(start + place)?.[name] ?? 0);
  const { drawing, peak } = chart(counts("allowed"), counts("refused"), 60, "Requests in each minute of the last hour");
  return h("div", {}, drawing, h("div", { class: "heading" }, h("small", {}, "an hour ago"), h("small", {}, `peak ${short(peak)}/min`)));
}

async function inspect(limit, caller, isReset = false) {
  try {
    const query = [["limit", limit], ...caller.map((value) => ["value", value])];
    const { rate, remaining, limit: most, reset, activity } = await (isReset ? api("POST", "reset", query) : api("GET", "inspect", query));
    const title = [callerName(caller), h("small", {}, `under ${limit}${isReset ? ", just reset" : ""}`)];
    if (!activity) return show(title, h("p", {}, "This caller is unlimited."));
    const facts = h(
      "dl", {}, fact("Rate", rate), fact("Remaining", `${whole(remaining)} of ${whole(most)}`), fact("More in", remaining < most ? span(reset) : "–"),
      fact(activity.partial ? "Allowed, at least" : "Allowed", whole(activity.allowed)), fact("Refused", refusals(activity.refused)),
      fact("Last refused", clock(activity.last_refused)),
    );
    const resetButton = h("button", { class: "primary", onclick: () => inspect(limit, caller, true) }, "Reset allowance");
    return show(title, [facts, lastHour(activity.minutes)], resetButton);
  } catch (error) {
    return showFailure(error);
  }
}

async function search(text) {
  const refusal = await api("GET", "why", { id: text }).catch(() => null);
  if (!refusal) {
    const { matches } = await api("GET", "status", { search: text });
    return show(`Callers like “${text}”`, callers(matches, "No caller of the last hour and no recent refusal matches."));
  }
  const facts = h(
    "dl", {}, fact("Time", clock(refusal.time)), fact("Request", `${refusal.method} ${refusal.path}`), fact("Route", refusal.route),
    fact("Address", refusal.address), refusal.caller && fact("Caller", callerLink(refusal.limit, refusal.caller)),
    refusal.anonymous && fact("Anonymous, since", refusal.anonymous), refusal.retry_after && fact("Told to wait", span(refusal.retry_after)),
  );
  return show(`${text} was refused`, [h("p", {}, `Because ${refusal.reason}.`), facts]);
}

function askForToken(complaint) {
  delete sessionStorage.token;
  [$("login").hidden, $("main").hidden, $("search").hidden] = [false, true, true];
  fill("health");
  $("login-error").textContent = complaint;
  $("token").focus();
}

let timer;
async function refresh() {
  if (!sessionStorage.token) return;
  try {
    render(await api("GET", "status"));
    [$("login").hidden, $("main").hidden, $("search").hidden] = [true, false, false];
  } catch {
    if (sessionStorage.token) fill("health", h("li", {}, state(false, "tidegate does not answer")));
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  refresh();
});
$("search").addEventListener("submit", (event) => {
  event.preventDefault();
  if ($("query").value.trim()) search($("query").value.trim()).catch(showFailure);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") hideFound();
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  $("query").select();
});
document.addEventListener("visibilitychange", refresh);

// A fragment never leaves the browser, so a link may carry the token there.
if (location.hash.startsWith("#token=")) {
  sessionStorage.token = decodeURIComponent(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
}
if (sessionStorage.token) refresh();
else askForToken("");
