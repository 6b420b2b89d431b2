// Does one job on the status page in Chromium: JOB ADMIN-URL TOKEN PROXY-URL [ARGUMENT…].
// Any fault ends it with an error. tests/scenarios/page.rs has the configuration of each job.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { chromium } from "playwright-core";

const [job, url, token, proxy, ...rest] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
const page = await browser.newPage({ viewport: { width: 390, height: 800 }, colorScheme: "dark" });

async function send({ path = "/", address = "192.0.2.1", key } = {}) {
  const headers = { "x-forwarded-for": address, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(proxy + path, { headers });
  await response.arrayBuffer();
  return response;
}
const statusOf = async (request) => (await send(request)).status;

async function repeat(times, request) {
  for (let sent = 0; sent < times; sent++) await send(request);
}

let isDone = false;
/** Keeps sending what `next` gives, until the job ends. */
async function keepSending(next) {
  for (let sent = 0; !isDone; sent++) {
    await send(next(sent)).catch(() => null);
    await sleep(20);
  }
}
const passersBy = () => void keepSending((sent) => ({ address: `198.51.${Math.floor(sent / 250)}.${sent % 250}` }));

const signIn = () => page.goto(`${url}#token=${token}`);
const see = (selector, text) => page.locator(selector).filter({ hasText: text }).first().waitFor();
const press = (selector, name) => page.locator(selector).getByRole("button", { name, exact: true }).first().click();
const factOf = (name) => page.locator(`#found [data-key="${name}"] dd`);

async function type(text) {
  await page.keyboard.type(text);
  await page.keyboard.press("Enter");
}

async function search(text) {
  await page.fill("#query", text);
  await page.press("#query", "Enter");
  await see("#found h2", text);
}

async function assertFits() {
  const outside = await page.evaluate(() => [...document.querySelectorAll("td, dd, button, input, select, small, h2, h3, li")]
    .filter((element) => element.getBoundingClientRect().right > (element.closest(".card")?.getBoundingClientRect().right ?? innerWidth))
    .map((element) => element.outerHTML));
  assert.deepEqual(outside, []);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), page.viewportSize().width);
}

const jobs = {
  async keyboard(requestId) {
    await page.goto(url);
    for (const wrong of ["a wrong token", `${token}’`]) {
      await page.evaluate(() => (document.getElementById("login-error").textContent = ""));
      await type(wrong);
      await see("#login-error", "That is not the token.");
    }
    await type(token);
    await see("#most_refused", "<img src=x onerror=alert(1)>");
    await page.locator("#routes svg").first().waitFor();
    assert.equal(await page.locator("img").count(), 0);
    await page.keyboard.press("/");
    await type(requestId);
    await see("#found", "the limit tools allows 2");
    await see("#found", "Lifts at");
    await page.keyboard.press("/");
    await type("<IMG");
    await see("#found", "Callers like");
    await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await see("#found dl", "0 of 2");
    // The way to the reset leads over the time of a block, and its button.
    for (let step = 0; step < 3; step++) await page.keyboard.press("Tab");
    await page.keyboard.press("Enter");
    await see("#found dl", "2 of 2");
  },

  async block() {
    await repeat(9, { address: "192.0.2.7" });
    for (const address of ["203.0.113.1", "203.0.113.2"]) await send({ address, key: "bob" });
    passersBy();
    await signIn();
    await press("#most_refused", "192.0.2.7");
    await see("#found h2", "banned");
    assert.match(await factOf("Refused until").textContent(), /in 2 d 1[12] h/);
    await press("#bans", "Lift ban");
    await page.locator("#bans").waitFor({ state: "hidden" });
    assert(Number((await send({ address: "192.0.2.7" })).headers.get("retry-after")) <= 3600);

    await page.locator("#found select").selectOption("7d");
    await sleep(1200);
    await press("#found", "Block");
    await see("#found h2", "blocked");
    assert.equal(await statusOf({ address: "192.0.2.7" }), 403);
    const status = await (await fetch(`${url}api/status`, { headers: { authorization: `Bearer ${token}` } })).json();
    assert.equal(Math.round((Date.parse(status.blocks[0].until) - Date.now()) / 86400e3), 7);

    await press("#busiest", "bob");
    await see("#found tr", "203.0.113.2");
    await page.locator("#found tr", { hasText: "203.0.113.1" }).getByRole("button", { name: "Block" }).click();
    await see("#blocks", "203.0.113.1");
    await page.keyboard.press("Escape");
    // The second click comes after the next row has moved under the pointer.
    await page.locator("#blocks button").first().hover();
    for (const clickCount of [1, 2]) {
      await page.mouse.down({ clickCount });
      await page.mouse.up({ clickCount });
      await page.locator("#blocks tbody tr").nth(1).waitFor({ state: "detached" });
    }
    await sleep(1200);
    assert.deepEqual([await statusOf({ address: "192.0.2.7" }), await statusOf({ address: "203.0.113.1" })], [429, 403]);
  },

  async search() {
    passersBy();
    await signIn();
    const expected = {
      "ann-laptop": [/ann · crm.*7 of 9/, /ann\/ann-laptop.*7 of 8/],
      "2001:0DB8:0:0::0001": [/2001:db8::\/64.*6 of 9/, /2001:db8::\/64.*5 of 8/],
      bob: [/bob · crm.*5 of 9/, /bob\/bob.*4 of 8/],
      "nobody-at-all": [],
    };
    await see("#health", "2 of 2 nodes");
    for (const [text, rows] of Object.entries(expected)) {
      await search(text);
      for (const row of rows) await see("#found tr", row);
      assert.equal(await page.locator("#found tbody tr").count(), rows.length, text);
    }
  },

  async reset() {
    const callers = [{ key: "odd" }, { address: "10.9.8.7" }, { key: "a", path: "/keys" }, { key: "b", path: "/keys" }];
    // Each is refused much more often than the next, so the rows keep this order.
    for (const [index, caller] of callers.entries()) await repeat(40 - 10 * index, caller);
    passersBy();
    await signIn();
    for (const index of callers.keys()) {
      await page.locator("#most_refused tbody tr").nth(index).getByRole("button").click();
      await press("#found", "Reset allowance");
      await see("#found dl", "1 of 1");
      const statuses = [];
      for (const caller of callers) statuses.push(await statusOf(caller));
      assert.deepEqual(statuses, callers.map((_, other) => (other === index ? 200 : 429)));
      await page.keyboard.press("Escape");
    }
  },

  async upstream() {
    await signIn();
    await see("#upstreams", "not checked");
    const failed = await send();
    passersBy();
    await see("#health", "1 server failing");
    await sleep(3000);
    assert.doesNotMatch(await page.locator("#upstreams").textContent(), /\bhealthy|not checked/);
    await see("#upstreams", /refused/);
    await search(failed.headers.get("x-id"));
    await see("#found h2", "failed");
    assert.match(await factOf("Server").textContent(), /127\.0\.0\.1:\d+/);
  },

  async routes() {
    await signIn();
    await see("#window", "last");
    for (let number = 0; number < 200; number++) await send({ path: `/${number}` });
    await see('#totals [data-key="Requests in 5 min"] dd', /^200$/);
    void keepSending((sent) => ({ path: `/${sent % 200}` }));
    await see("#routes-note", "48 busiest of 1,001 routes");
    await page.fill("#route-filter", "r777");
    await see("#routes h3", "r777");
    await press("#limits", "Show all 1,000");
    await see("#limits", "l999");
    await search("192.0.2.1");
    await see("#found", "More match than are listed");
    await assertFits();
  },

  async outage(redis, tidegate) {
    passersBy();
    await signIn();
    await see("#health", "Store up");
    process.kill(Number(redis), "SIGKILL");
    await see("#alerts", "This is only one node");
    await press("#blocks", "Unblock");
    await see("#notice .bad", "this node only");
    for (const signal of ["SIGSTOP", "SIGKILL"]) {
      await see("#health", "Serving");
      process.kill(Number(tidegate), signal);
      await see("body.stale #stale", /does not respond\. All that is shown is from/);
      assert.equal(await page.locator("#health").textContent(), "No response");
      if (signal === "SIGSTOP") process.kill(Number(tidegate), "SIGCONT");
    }
  },

  async live(name) {
    await repeat(20, { key: "long" });
    // The leader changes all the time, so that the rows keep trading places.
    void keepSending((sent) => (sent % 4 === 0 ? { key: "long" } : { address: `198.51.100.${Math.floor((sent + 25) / 50) % 2}` }));
    await signIn();
    const link = page.locator("#busiest").getByRole("button", { name });
    await link.hover();
    await page.mouse.down();
    await sleep(2500);
    await page.mouse.up();
    await see("#found h2", name);
    assert.equal(await factOf("Latest credential").textContent(), `${name}/long`);
    assert.match(await factOf("More at").textContent(), /in 2 d 1[12] h/);
    const spent = await factOf("Spent").textContent();
    await factOf("Spent").filter({ hasNotText: new RegExp(`^${spent}$`) }).waitFor();
    for (const width of [1280, 980, 700, 320, 390]) {
      await page.setViewportSize({ width, height: 800 });
      await assertFits();
    }

    await page.keyboard.press("Escape");
    await page.locator("#found").waitFor({ state: "hidden" });
    await sleep(2500);
    assert(await link.evaluate((element) => element === document.activeElement), "the focus is lost");
    await page.locator("#busiest tbody td:nth-child(3)").first().selectText();
    const selection = () => page.evaluate(() => getSelection().toString());
    const selected = await selection();
    await sleep(2500);
    assert.match(selected, /\d/);
    assert.equal(await selection(), selected);

    await press("#shadow_refused", name);
    await see("#found h2 .tag", "shadow");
    await see("#found dt", "Would have been refused");
  },

  async customers() {
    await signIn();
    await see("#crawlers tr", /bytespider.*3/);
    await see("#models tr", /smallchat3/);
    await press("#quotas", "Who spent most");
    await see("#found tr", /bob3/);
    await assertFits();
    await press("#found", "bob");
    await see("#found tr", "97 of 100");
  },
};

try {
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  await jobs[job](...rest);
  assert.deepEqual(faults, []);
} catch (error) {
  console.error(await page.locator("body").innerText());
  throw error;
} finally {
  isDone = true;
  await browser.close();
}
