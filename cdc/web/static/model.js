// From status.json to what the page draws. The server has judged every part, and this only chooses words and colours.
// Maps throughout, since a table or a view may be called "constructor".

const TONES = { stopped: "bad", failing: "bad", delayed: "warn", drifted: "warn", incomplete: "warn", unknown: "idle", current: "good" };
const LOOP_TONES = { starting: "busy", stopping: "busy", waiting: "warn", retrying: "warn", restarting: "warn", stopped: "bad", stalled: "bad" };
const VERDICTS = { attention: "Needs attention", starting: "Starting", busy: "Not current yet", healthy: "Healthy" };

export const toneOfLoop = (loop) => LOOP_TONES[loop.state] ?? "good";
export const isTrouble = (tone) => tone === "bad" || tone === "warn";
const toneOf = (health) => TONES[health.state] ?? "busy";
const mapOf = (object) => new Map(Object.entries(object));
const located = ({ state, step, at }) => (step && step !== "view" ? `${state} at ${at === "Kafka" ? at : `the ${step}`}` : state);

export function model(report) {
  const { connectors, verdict } = report.status;
  const views = viewsOf(report);
  const causes = report.status.causes.map((cause) => ({ ...cause, tone: toneOf(cause), state: located(cause) }));
  causes.sort((a, b) => isTrouble(b.tone) - isTrouble(a.tone)); // or many fills would hide the dead letters
  const places = [...views.map((view) => [view.label, view]), ...connectors.flatMap((each) => each.tables).map((table) => [table.topic, table])];
  const letterTotals = new Map(places.map(([place, part]) => [place, part.dead_letters]).filter(([, total]) => total));
  const tone = causes[0]?.tone ?? "good";
  const words = verdict === "starting" && tone === "idle" ? "Not measured yet" : VERDICTS[verdict];
  return { views, groups: groupsOf(report, views), causes, letterTotals, verdict: [tone, words] };
}

/** A part whose state comes from another step names that step. `own` is the part's name in a health's `at`. */
function appearance({ health, dead_letters }, own, whenCurrent) {
  const tone = toneOf(health);
  const isOwn = health.at === own;
  const state = health.state === "current" ? whenCurrent : isOwn ? health.state : located(health);
  const origin = isTrouble(tone) && (isOwn || health.step === "store");
  return { tone, state, origin, troubled: isTrouble(tone) || dead_letters > 0 };
}

function viewsOf(report) {
  const [applyRates, standstills] = [report.apply_rates, report.standstills].map(mapOf);
  return report.status.views.map((view) => {
    const label = `${view.sink}.${view.name}`;
    // A fill reads old records, whose age is no delay. `standstills` has a fill even while a worse state hides it.
    const filling = standstills.has(label) || ["filling", "rebuilding"].includes(view.health.state);
    const delay = filling ? null : view.lag_seconds;
    return { ...view, label, filling, delay, rate: applyRates.get(label), ...appearance(view, label, "live") };
  });
}

/** One group for each connector or stream, and in it one lane for each topic. */
function groupsOf(report, views) {
  const { connectors } = report.status;
  const [writeRates, readerDelays, writers] = [report.write_rates, report.reader_lags, report.writers].map(mapOf);
  const working = new Set(report.processes.flatMap((each) => each.loops).filter((loop) => loop.state === "working").map((loop) => loop.name));
  const lane = (topic, table) => {
    const own = views.filter((view) => view.topic === topic);
    const readers = new Set([...(table?.read_by ?? []), ...connectors.filter((each) => each.inputs.includes(topic)).map((each) => each.name)]);
    own.forEach((view) => readers.delete(view.label));
    const names = [topic, table?.name ?? "", ...(table?.tables ?? []), ...own.map((view) => view.label), ...readers];
    const parts = table ? [table, ...own] : own;
    return { topic, table, rate: writeRates.get(topic), views: own, onward: [...readers], parts, names };
  };
  // While Kafka is away or a reader starts, a topic's table is not known. The file still says who writes it.
  const measured = new Set(connectors.flatMap((each) => each.tables).map((table) => table.topic));
  const unmeasured = [...new Set([...views.map((view) => view.topic), ...writers.keys()])].filter((topic) => !measured.has(topic));
  const groups = connectors.map((each) => {
    const isStream = each.inputs.length > 0;
    const whenCurrent = (isStream ? "running" : "reading") + (working.has(each.name) ? "" : " in another instance");
    const connector = { ...each, isStream, delay: readerDelays.get(each.name), ...appearance(each, each.name, whenCurrent) };
    if (each.health.step === "source") connector.state = located(each.health);
    const ownName = (table) => (isStream && table.health.step === "stream" ? each.name : table.topic);
    const tables = each.tables.map((table) => ({ ...table, ...appearance(table, ownName(table), "streaming") }));
    const rest = unmeasured.filter((topic) => writers.get(topic) === each.name);
    return { id: each.name, connector, lanes: [...tables.map((table) => lane(table.topic, table)), ...rest.map((topic) => lane(topic))] };
  });
  const others = unmeasured.filter((topic) => !writers.has(topic));
  return others.length ? [...groups, { id: "", lanes: others.map((topic) => lane(topic)) }] : groups;
}
