// From status.json to what the page draws: groups of lanes, one lane a topic, and a list of what needs attention.
// Maps throughout, since a table or a view may be called "constructor".

import { duration, plural } from "./words.js";

const LAGGING_SECONDS = 60;

const LOOP_TONES = { starting: "busy", stopping: "busy", waiting: "warn", retrying: "warn", restarting: "warn", stopped: "bad", stalled: "bad" };
export const toneOfLoop = (loop) => LOOP_TONES[loop?.state] ?? "good";
export const isTrouble = (tone) => tone === "bad" || tone === "warn";

export function model(report) {
  const loops = new Map(report.processes.flatMap((each) => each.loops).map((loop) => [loop.name, loop]));
  const [writeRates, applyRates, readerDelays, stuckSeconds] = ["write_rates", "apply_rates", "reader_lags", "standstills"].map(
    (name) => new Map(Object.entries(report[name])),
  );
  const views = report.status.views.map((view) => {
    const label = `${view.sink}.${view.name}`;
    return { ...view, label, rate: applyRates.get(label), ...viewStatus(view, loops.get(label), stuckSeconds.get(label)) };
  });
  const streams = report.status.connectors.filter((each) => each.stream);
  const lane = (topic, table) => {
    const own = views.filter((view) => view.topic === topic);
    const readers = streams.filter((each) => each.stream.inputs.includes(topic)).map((each) => each.name);
    const troubled = [table, ...own].some((each) => isTrouble(each?.tone));
    const names = [topic, table?.name, ...own.map((view) => view.label), ...readers].join(" ").toLowerCase();
    return { topic, table, rate: writeRates.get(topic), views: own, streams: readers, troubled, names };
  };
  const groups = report.status.connectors.map((each) => {
    const connector = { ...each, delay: readerDelays.get(each.name) };
    Object.assign(connector, connectorStatus(connector, loops.get(each.name)));
    const lanes = each.tables.map((table) => lane(table.topic, { ...table, ...tableStatus(table, connector) }));
    return { id: each.name, connector, lanes };
  });
  const written = new Set(groups.flatMap((group) => group.lanes.map((each) => each.topic)));
  const others = [...new Set(views.map((view) => view.topic))].filter((topic) => !written.has(topic));
  if (others.length) groups.push({ id: "", lanes: others.map((topic) => lane(topic)) });
  return { groups, views, problems: problems(groups, views), starting: [...loops.values()].some((loop) => loop.state === "starting") };
}

/** Each `...Status` function returns a `tone` and a `state`, and for trouble a `why` that says what to do. */
function loopStatus(loop) {
  const tone = toneOfLoop(loop);
  return tone === "good" ? null : { tone, state: loop.state, why: loop.problem ?? "The process ended. The log has the cause." };
}

function connectorStatus(connector, loop) {
  const own = loopStatus(loop);
  if (isTrouble(own?.tone)) return own;
  if (connector.problem) return { tone: "bad", state: "needs attention", why: connector.problem };
  if (own) return own;
  if (!connector.reading) return { tone: "bad", state: "no reader", why: "No reader is running." };
  if (connector.delay > LAGGING_SECONDS) return { tone: "warn", state: "delayed", why: `The reader is ${duration(connector.delay)} behind.` };
  return { tone: "good", state: loop?.state === "standby" ? "read by another instance" : "reading" };
}

function tableStatus(table, connector) {
  if (table.problem) return { tone: "bad", state: "stopped", why: table.problem };
  if (table.refresh) return { tone: "busy", state: "refreshing" };
  if (table.dead_letters) return { tone: "warn", state: "streaming" };
  return connector.reading && connector.state !== "stalled" ? { tone: "good", state: "streaming" } : { tone: "idle", state: "waiting" };
}

function viewStatus(view, loop, stuckSeconds) {
  const own = loopStatus(loop);
  if (isTrouble(own?.tone)) return own;
  if (view.problem) return { tone: "bad", state: "needs attention", why: view.problem };
  if (own) return own;
  if (!view.generation) return { tone: "busy", state: "not set up" };
  if (stuckSeconds > LAGGING_SECONDS) {
    return { tone: "warn", state: "rebuild stuck", why: `The rebuild has not moved for over ${LAGGING_SECONDS} s. Check its workers.` };
  }
  if (!view.live) return { tone: "busy", state: "rebuilding" };
  if (view.lag_seconds > LAGGING_SECONDS) return { tone: "warn", state: "delayed", why: `The view is more than ${LAGGING_SECONDS} s behind.` };
  return { tone: view.dead_letters ? "warn" : "good", state: "live" };
}

/** Lists each cause once, however many tables and views share it. */
function problems(groups, views) {
  const parts = [
    ...groups.flatMap((group) => [group.connector, ...group.lanes.map((lane) => lane.table)]).filter(Boolean),
    ...views.map((view) => ({ ...view, name: view.label })),
  ];
  const byCause = new Map();
  for (const { name, tone, why } of parts.filter((part) => isTrouble(part.tone) && part.why)) {
    if (!byCause.has(why)) byCause.set(why, { tone, why, names: [] });
    byCause.get(why).names.push(name);
  }
  const refusing = parts.filter((part) => part.dead_letters);
  const letters = refusing.reduce((sum, part) => sum + part.dead_letters, 0);
  const found = [...byCause.values()].sort((a, b) => (b.tone === "bad") - (a.tone === "bad"));
  const why = `${plural(letters, "dead letter")}. Correct the row or the cause, then run \`cdc dlq retry\`.`;
  return letters ? [...found, { tone: "warn", why, names: refusing.map((part) => part.name), letters }] : found;
}
