// The status page: signing in, polling, and saying so when the figures have gone stale.

import { api, ApiError } from "./api.js";
import { $, fill, h } from "./dom.js";
import { render } from "./overview.js";
import { closePanel, refreshPanel, search } from "./panel.js";
import { formatTime, state } from "./widgets.js";

/** A response that has not come by this long after it was asked for makes the figures stale. */
const STALE_AFTER_MS = 3500;

/** @param {string} id */
const field = (id) => /** @type {HTMLInputElement} */ ($(id));

/** @type {number | undefined} */
let timer;
/** Numbers each poll, so that a slow one cannot overwrite a later one. */
let polls = 0;
/** @type {number | null} */
let lastResponse = null;

/** @param {boolean} isSignedIn */
function setSignedIn(isSignedIn) {
  $("login").hidden = isSignedIn;
  $("main").hidden = !isSignedIn;
  $("search").hidden = !isSignedIn;
}

/** @param {string} message */
function askForToken(message) {
  delete sessionStorage.token;
  setSignedIn(false);
  setStale(false);
  fill("health");
  $("login-error").textContent = message;
  field("token").select();
  field("token").focus();
}

/** @param {boolean} isStale */
function setStale(isStale) {
  document.body.classList.toggle("stale", isStale);
  $("stale").hidden = !isStale;
  if (!isStale) return;
  fill("stale", "tidegate does not respond.", lastResponse !== null && ` All that is shown is from ${formatTime(lastResponse)}.`);
  fill("health", h("li", {}, state("bad", "No response")));
  document.title = "no response · tidegate";
}

async function refresh() {
  if (!sessionStorage.token) return;
  clearTimeout(timer);
  const poll = ++polls;
  const watchdog = setTimeout(() => poll === polls && setStale(true), STALE_AFTER_MS);
  try {
    const [status] = await Promise.all([api("GET", "status", { route: field("route-filter").value }), refreshPanel()]);
    if (poll !== polls) return;
    lastResponse = Date.now();
    setStale(false);
    setSignedIn(true);
    render(status);
  } catch (error) {
    if (poll !== polls) return;
    if (error instanceof ApiError && error.status === 401) askForToken("That is not the token.");
    else setStale(true);
  } finally {
    clearTimeout(watchdog);
  }
  timer = setTimeout(refresh, document.hidden ? 10000 : 1000);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = field("token").value.trim();
  refresh();
});
$("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = field("query").value.trim();
  if (text) search(text);
});
$("route-filter").addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(refresh, 150);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closePanel();
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  field("query").select();
});
document.addEventListener("visibilitychange", refresh);
addEventListener("changed", refresh);

// A fragment never leaves the browser, so a link may carry the token there. In it, + is not a space.
const linkedToken = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
if (linkedToken) {
  sessionStorage.token = linkedToken;
  history.replaceState(null, "", location.pathname);
}
if (sessionStorage.token) refresh();
else askForToken("");
