// Drives the status page in Chromium: ADMIN-URL TOKEN REQUEST-ID. Any fault ends it with an error.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

const [url, token, requestId] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath: execSync("command -v chromium").toString().trim() });
try {
  const page = await browser.newPage({ viewport: { width: 390, height: 800 }, colorScheme: "dark" });
  const faults = [];
  page.on("pageerror", (error) => faults.push(error));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  const type = async (text) => {
    await page.keyboard.type(text);
    await page.keyboard.press("Enter");
  };
  const found = (text) => page.locator("#found").getByText(text).first().waitFor();

  await page.goto(url);
  await type("a wrong token");
  await page.getByText("That is not the token.").waitFor();
  await page.fill("#token", "");
  await type(token);
  await page.locator("#most_refused").getByText("<img src=x onerror=alert(1)>").waitFor();
  await page.locator("#routes svg").first().waitFor();
  assert.equal(await page.locator("img").count(), 0);
  assert(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it is wider than a phone");

  await page.keyboard.press("/");
  await type(requestId);
  await found("the limit tools allows 2 a minute");
  await page.keyboard.press("/");
  await type("<IMG");
  await found("Callers like");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await found("0 of 2");
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await found("2 of 2");
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
