// The pipeline, drawn as one lane a topic: its table or stream, the topic, and what reads it.

import { chart } from "./chart.js";
import { el } from "./dom.js";
import { firstNames, firstRows } from "./folding.js";
import { bytes, count, duration, moment, offsets, plural, recordRate } from "./words.js";

const FIRST_LANES = 25;

/** `choice` is what the user has asked to see. `delays` has each view's delay over time, and `now` is the server's clock. */
export function flow(groups, choice, delays, now) {
  const drawn = groups.map((group) => drawGroup(group, choice, delays, now)).filter(Boolean);
  return drawn.length ? drawn : el("p.card.empty", choice.filter || !choice.troubled ? "Nothing matches." : "Nothing needs attention.");
}

function drawGroup({ id, connector, lanes }, choice, delays, now) {
  const { filter, troubled, opened } = choice;
  const isNamed = (lane) => [...lane.names, ...(connector?.inputs ?? [])].some((each) => matches(each, filter));
  const matching = lanes.filter((lane) => isNamed(lane) && (!troubled || lane.parts.some((each) => each.troubled)));
  if (!matching.length && (filter || (troubled && !connector?.troubled))) return null;
  if (lanes.length > FIRST_LANES) matching.sort((a, b) => urgency(b) - urgency(a));
  const [shown, more] = firstRows(matching, FIRST_LANES, `lanes ${id}`, opened);
  const isStream = connector?.isStream;
  const source = ({ table }) => (isStream ? streamNode(connector, table) : connector ? tableNode(table, choice) : el("div"));
  const headings = [isStream ? "Inputs and stream" : connector ? "Table or document" : "", "Topic", "Views"];
  return el(
    "div.card.group",
    groupHead(connector, now),
    shown.length > 0 && el("div.lane.columns", headings.map((each) => el("span", each))),
    shown.map((lane) => el(`div.lane.${isStream ? "streamed" : ""}`, source(lane), topicNode(lane, connector), readers(lane, delays))),
    !lanes.length && (isStream ? el("div.lane.streamed", streamNode(connector)) : el("p.empty", "Its tables are not known.")),
    more,
    connector?.notes.map((note) => el("p.note", note)),
  );
}

const matches = (text, filter) => text.toLowerCase().includes(filter);
const urgency = (lane) => Math.max(0, ...lane.parts.map((each) => (each.origin ? 3 : each.troubled ? 2 : each.tone === "busy")));
const fact = (name, value) => el("div", el("dt", name), el("dd", value));
const measure = (name, text) => fact(name, text.split(/(?= )/).map((part, index) => (index ? part : el("b", part))));
const state = (part) => el(`span.state.${part.tone}`, part.state);
const name = (text) => el("span.name", text.split(/(?<=\.)/).map((part) => [part, el("wbr")]));
const node = (kind, part, ...parts) => el(`div.node.${kind}.${part.tone}.${part.origin ? "origin" : ""}`, parts);
const badge = (total, place) => total > 0 && el("a.badge", { href: "#letters", "data-place": place }, plural(total, "dead letter"));
const ago = (ms, now) => (ms == null ? duration(null) : `${duration(Math.round((now - ms) / 1000))} ago`);

function groupHead(connector, now) {
  if (!connector) return el("div.head", el("h3", "Other topics"), el("span.quiet", "No table or stream of this pipeline is known to feed them"));
  const { stream } = connector;
  const facts = connector.isStream
    ? [
        fact("Delay", duration(stream?.delay_seconds)),
        fact("Lag", offsets(stream?.lag)),
        fact("Checkpoint", ago(stream?.checkpoint_ms, now)),
      ]
    : [
        fact("Delay", duration(connector.delay)),
        fact("WAL unconfirmed", bytes(connector.behind_bytes)),
        fact("WAL held", bytes(connector.held_bytes)),
        fact("Checkpoint", ago(connector.checkpoint_ms, now)),
      ];
  return el("div.head", el("h3", connector.name), state(connector), el("dl.facts", facts));
}

function tableNode(table, { filter, opened }) {
  if (!table) return el("div.node.unknown.quiet", "Table not known");
  const members = [...table.tables].sort((a, b) => matches(b, filter) - matches(a, filter));
  return node(
    "table",
    table,
    name(table.name),
    el("div.row", state(table), badge(table.dead_letters, table.topic)),
    refreshBar(table, "rows"),
    members.length > 0 && el("p.members.quiet", "from ", firstNames(members, `members ${table.topic}`, opened)),
  );
}

/** Ordinary changes queue some reads too, which are not worth a bar. */
function refreshBar({ name, refresh, health }, unit) {
  if (!refresh || health.state === "current") return null;
  return bar(name, { done: refresh.rows, total: refresh.total >= refresh.rows ? refresh.total : null, unit });
}

function bar(owner, { done, total, unit }) {
  const words = total
    ? `${Math.floor((100 * done) / total)}%: ${count(done)} of ${unit === "rows" ? "about " : ""}${count(total)} ${unit}`
    : `${count(done)} ${unit} so far`;
  return el("div.progress", el("progress", { "aria-label": `Progress of ${owner}` }, total && { max: total, value: done }), el("span.quiet", words));
}

function streamNode(connector, table) {
  const { stream } = connector;
  const own = table ?? connector;
  return el(
    "div.source",
    el("div.inputs", connector.inputs.map((topic) => el("div.node.input", name(topic)))),
    node(
      "stream",
      own,
      name(connector.name),
      el("div.row", state(own), badge(table?.dead_letters, table?.topic)),
      table && refreshBar(table, "offsets"),
      stream && streamFigures(stream),
    ),
  );
}

function streamFigures(stream) {
  const hasEventTime = (stream.watermark_ms ?? stream.newest_ms) != null;
  return el(
    "dl.figures",
    hasEventTime && [fact("Watermark", moment(stream.watermark_ms)), fact("Newest event", moment(stream.newest_ms))],
    stream.held_by && fact("Held back by", stream.held_by),
    fact("Events counted", `${count(stream.counted)} (${count(stream.corrected)} corrected)`),
    fact("Late", count(stream.late)),
    fact("Unreadable", count(stream.unreadable)),
    fact("Changes ignored", count(stream.ignored)),
  );
}

function topicNode(lane, connector) {
  const edges = [connector && "fed", (lane.views.length || lane.onward.length) && "read", lane.rate > 0 && "moving"];
  const rate = lane.rate != null && el("span.quiet", recordRate(lane.rate));
  return el(`div.link.${edges.filter(Boolean).join(".")}`, el("div.node.topic", name(lane.topic), rate));
}

function readers(lane, delays) {
  const branch = (moving, node) => el(`div.branch.${moving ? "moving" : ""}`, node);
  const kind = (reader) => (reader.includes(".") ? "runs in another instance" : "stream"); // only a view's label has a dot
  if (!lane.views.length && !lane.onward.length) return el("span.quiet.unread", lane.table && "No view reads it");
  return el(
    "div.readers",
    lane.views.map((view) => branch(view.rate > 0, viewNode(view, lane, delays.get(view.label)))),
    lane.onward.map((reader) => branch(false, el("div.node.onward", name(reader), " ", el("span.quiet", kind(reader))))),
  );
}

function viewNode(view, lane, delays) {
  return node(
    "view",
    view,
    { title: view.generation && `Generation ${view.generation}` },
    el("div", name(view.label), el("div.row", state(view), badge(view.dead_letters, view.label))),
    el("div.trend", !view.filling && view.delay != null && chart(delays, 2, `Delay of ${view.label}`)),
    el(
      "dl.measures",
      view.filling ? measure("Time left", duration(secondsLeft(view, lane))) : measure("Delay", duration(view.delay)),
      measure("Lag", offsets(view.lag)),
      measure("Applied", recordRate(view.rate)),
    ),
    view.progress && bar(view.label, view.progress),
    view.note && el("p.note", view.note),
    view.verification && verification(view.verification),
  );
}

function verification({ summary, proved_ms, progress, problem, note }) {
  const done = progress && (progress.total ? `${Math.floor((100 * progress.done) / progress.total)}%` : plural(progress.done, "row"));
  const title = note ?? (proved_ms && `Last proved equal at ${moment(proved_ms)}`);
  return [el("p.verified.quiet", { title }, `Verified: ${summary}${done ? ` (comparing: ${done})` : ""}`), problem && el("p.note", problem)];
}

/** Not known while a stream is still being built, nor while its topic grows as fast as it is applied. */
function secondsLeft({ lag, rate, progress }, lane) {
  if (lag == null || !(rate > 0)) return null;
  if (progress?.unit === "rows") {
    const unread = progress.total - progress.done; // those must first reach the topic, and then the view
    return progress.total && lane.rate > 0 ? Math.ceil(Math.max(unread / lane.rate, (unread + lag) / rate)) : null;
  }
  const gain = rate - (lane.rate ?? 0);
  return gain > 0 && !(lane.table?.refresh && !lane.table.refresh.queued_ms) ? Math.ceil(lag / gain) : null;
}
