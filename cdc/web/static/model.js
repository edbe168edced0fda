// From status.json to what the page draws: groups of lanes, one lane a topic, and a list of what needs attention.
// Maps throughout, since a table or a view may be called "constructor".

const LOOP_TONES = { starting: "busy", stopping: "busy", waiting: "warn", retrying: "warn", restarting: "warn", stopped: "bad", stalled: "bad" };
export const toneOfLoop = (loop) => LOOP_TONES[loop?.state] ?? "good";
export const isTrouble = (tone) => tone === "bad" || tone === "warn";

const TONES = { stopped: "bad", failing: "bad", delayed: "warn", incomplete: "warn", current: "good" };
const toneOf = (health) => TONES[health.state] ?? "busy";
const shown = ({ health }, whenCurrent) => ({ tone: toneOf(health), state: health.state === "current" ? whenCurrent : health.state });

export function model(report) {
  const loops = new Map(report.processes.flatMap((each) => each.loops).map((loop) => [loop.name, loop]));
  const [writeRates, applyRates, readerDelays] = ["write_rates", "apply_rates", "reader_lags"].map((name) => new Map(Object.entries(report[name])));
  const views = report.status.views.map((view) => {
    const label = `${view.sink}.${view.name}`;
    return { ...view, label, rate: applyRates.get(label), ...shown(view, "live") };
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
    const reading = loops.get(each.name)?.state === "working" ? "reading" : "read by another instance";
    const connector = { ...each, delay: readerDelays.get(each.name), ...shown(each, reading) };
    const lanes = each.tables.map((table) => lane(table.topic, { ...table, ...shown(table, "streaming") }));
    return { id: each.name, connector, lanes };
  });
  const written = new Set(groups.flatMap((group) => group.lanes.map((each) => each.topic)));
  const others = [...new Set(views.map((view) => view.topic))].filter((topic) => !written.has(topic));
  if (others.length) groups.push({ id: "", lanes: others.map((topic) => lane(topic)) });
  const letters = [...views, ...report.status.connectors.flatMap((each) => each.tables)].reduce((sum, part) => sum + part.dead_letters, 0);
  const causes = report.status.causes.map((cause) => ({ tone: toneOf(cause), why: cause.problem, names: cause.affects }));
  return { groups, views, letters, problems: causes.filter((cause) => isTrouble(cause.tone)) };
}
