// Asks for the figures again and again, draws them, and says so when they have grown old.

import { el, show } from "./dom.js";
import { flow } from "./flow.js";
import { model } from "./model.js";
import { causes, deadLetters, processes, tiles } from "./panels.js";
import { duration, plural } from "./words.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 10_000;
const STALE_MS = POLL_MS + TIMEOUT_MS;
const KEPT_DELAYS = 60;

const byId = (id) => document.getElementById(id);
const opened = new Set(); // the lists and texts that the user has unfolded
let place = ""; // the view or topic whose dead letters are listed, or none for all
let delays = new Map();
let latest = null; // the last answer, and its model
let answeredAt = Date.now();
let failed = false;

async function poll() {
  try {
    const response = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    take(await response.json());
    [answeredAt, failed] = [Date.now(), false];
  } catch {
    failed = true;
  }
  setTimeout(poll, POLL_MS);
  if (!failed) draw();
  drawFreshness();
}

function take(report) {
  latest = { report, now: report.history.at(-1).ts_ms, ...model(report) };
  const withNewest = (view) => [...(delays.get(view.label) ?? []).slice(1 - KEPT_DELAYS), [latest.now, view.delay]];
  delays = new Map(latest.views.map((view) => [view.label, withNewest(view)]));
  if (!latest.letterTotals.has(place)) place = "";
}

function draw() {
  const { report, groups, views, letterTotals, now } = latest;
  const choice = { filter: byId("filter").value.trim().toLowerCase(), troubled: byId("troubled").checked, opened, place };
  const topics = groups.reduce((sum, group) => sum + group.lanes.length, 0);
  show(byId("name"), report.status.pipeline);
  show(byId("causes"), causes(latest.causes, opened));
  show(byId("tiles"), tiles(report.history));
  show(byId("counts"), `${plural(topics, "topic")}, ${plural(views.length, "view")}`);
  show(byId("flow"), flow(groups, choice, delays, now));
  show(byId("letters"), deadLetters(report.letters, letterTotals, choice));
  show(byId("processes"), processes(report.processes));
  document.querySelector("main").hidden = false;
}

function drawFreshness() {
  const silence = Date.now() - answeredAt;
  const stale = failed || silence > STALE_MS;
  if (!stale && !latest) return;
  const [tone, words] = stale ? ["bad", "Disconnected"] : latest.verdict;
  const sampled = Math.max(0, ...(latest?.report.freshness ?? []).map((each) => (each.problem ? 0 : each.age_seconds)));
  document.title = `${words} · ${latest?.report.status.pipeline ?? "Headrace"}`;
  document.body.classList.toggle("stale", stale);
  byId("verdict").className = `verdict state ${tone}`;
  byId("stale").hidden = !stale;
  show(byId("verdict"), words);
  show(byId("updated"), latest && `Measured ${duration(Math.ceil(sampled + silence / 1000))} ago`);
  show(byId("stale"), el("code", "cdc run"), " does not answer. It has ended, is stalled, or cannot be reached.", latest && " The figures below are old.");
}

byId("filter").addEventListener("input", draw);
byId("troubled").addEventListener("change", draw);
document.querySelector("main").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.place !== undefined) place = dataset.place;
  else if (dataset.fold === undefined) return;
  else if (!opened.delete(dataset.fold)) opened.add(dataset.fold);
  draw();
});
setInterval(drawFreshness, 1000);
poll();
