// The pipeline, drawn as one lane a topic: its table or stream, the topic, and what reads it.

import { chart } from "./chart.js";
import { el } from "./dom.js";
import { isTrouble } from "./model.js";
import { bytes, count, duration, moment, plural, rate } from "./words.js";

const FIRST_LANES = 25;

/** `choice` is what the user has asked to see. `delays` has each view's delay over time, and `now` is the server's clock. */
export function flow(groups, choice, delays, now) {
  const drawn = groups.map((group) => drawGroup(group, choice, delays, now)).filter(Boolean);
  return drawn.length ? drawn : el("p.card.empty", "Nothing matches.");
}

function drawGroup({ id, connector, lanes }, { filter, troubled, opened }, delays, now) {
  const matching = lanes.filter((lane) => lane.names.includes(filter) && (lane.troubled || !troubled));
  if (!matching.length && (filter || (troubled && !isTrouble(connector?.tone)))) return null;
  if (lanes.length > FIRST_LANES) matching.sort((a, b) => urgency(b) - urgency(a));
  const shown = opened.has(id) ? matching : matching.slice(0, FIRST_LANES);
  const stream = connector?.stream;
  const source = (lane) => (stream ? streamNode(connector, lane.table) : lane.table ? tableNode(lane.table) : null);
  return el(
    "div.card.group",
    groupHead(connector, now),
    el("div.lane.columns", el("span", stream ? "Inputs and stream" : connector ? "Table" : ""), el("span", "Topic"), el("span", "Views")),
    shown.map((lane) => el(`div.lane.${stream ? "streamed" : ""}`, source(lane) ?? el("div"), topicNode(lane), readers(lane, delays))),
    !lanes.length && (stream ? el("div.lane", streamNode(connector)) : el("p.empty", "No table is known yet.")),
    matching.length > shown.length && el("button.more", { "data-group": id }, `Show all ${count(matching.length)}`),
    connector?.notes.map((note) => el("p.note", note)),
  );
}

const urgency = (lane) => 2 * lane.troubled + [lane.table, ...lane.views].some((each) => each?.tone === "busy");
const fact = (name, value) => el("div", el("dt", name), el("dd", value));
const state = (part) => el(`span.state.${part.tone}`, part.state);
const name = (text) => el("span.name", { title: text }, text);
const letters = (part) => part?.dead_letters && el("a.badge", { href: "#letters" }, plural(part.dead_letters, "dead letter"));
const ago = (ms, now) => (ms == null ? duration(null) : `${duration(Math.round((now - ms) / 1000))} ago`);

function groupHead(connector, now) {
  if (!connector) return el("div.head", el("h3", "Other topics"), el("span.quiet", "Written by another application or instance"));
  const { stream } = connector;
  const facts = stream
    ? [fact("Lag", `${count(stream.lag)} offsets`), fact("Checkpoint", ago(stream.checkpoint_ms, now))]
    : [
        fact("Delay", duration(connector.delay)),
        fact("WAL unconfirmed", bytes(connector.behind_bytes)),
        fact("WAL held", bytes(connector.held_bytes)),
        fact("Checkpoint", ago(connector.checkpoint_ms, now)),
      ];
  return el("div.head", el("h3", connector.name), state(connector), el("dl.facts", facts));
}

function tableNode(table) {
  return el(`div.node.table.${table.tone}`, name(table.name), el("div.row", state(table), letters(table)), progress(table.refresh));
}

function progress(refresh) {
  if (!refresh) return null;
  const estimated = refresh.total > 0 && refresh.total >= refresh.rows;
  return [
    el("progress", estimated && { max: refresh.total, value: refresh.rows }),
    el("span.quiet", `${count(refresh.rows)}${estimated ? ` of about ${count(refresh.total)}` : ""} rows`),
  ];
}

function streamNode(connector, table) {
  const { stream } = connector;
  const own = table ?? connector;
  return el(
    "div.source",
    el("div.inputs", stream.inputs.map((topic) => el("div.node.input", name(topic)))),
    el(
      `div.node.stream.${own.tone}`,
      name(connector.name),
      el("div.row", state(own), letters(table)),
      progress(table?.refresh),
      el(
        "dl.figures",
        fact("Watermark", moment(stream.watermark_ms)),
        fact("Newest event", moment(stream.newest_ms)),
        stream.held_by && fact("Held back by", stream.held_by),
        fact("Events counted", `${count(stream.counted)} (${count(stream.corrected)} corrected)`),
        fact("Late", count(stream.late)),
        fact("Unreadable", count(stream.unreadable)),
        fact("Changes ignored", count(stream.ignored)),
      ),
    ),
  );
}

function topicNode(lane) {
  const edges = [lane.table && "fed", (lane.views.length || lane.streams.length) && "read", lane.rate > 0 && "moving"];
  return el(`div.link.${edges.filter(Boolean).join(".")}`, el("div.node.topic", name(lane.topic), el("span.quiet", rate(lane.rate))));
}

function readers(lane, delays) {
  const branch = (moving, node) => el(`div.branch.${moving ? "moving" : ""}`, node);
  if (!lane.views.length && !lane.streams.length) return el("span.quiet.unread", "No view reads it");
  return el(
    "div.readers",
    lane.views.map((view) => branch(view.rate > 0, viewNode(view, delays.get(view.label)))),
    lane.streams.map((stream) => branch(false, el("div.node.onward", el("span.quiet", "into the stream "), name(stream)))),
  );
}

function viewNode(view, delays) {
  return el(
    `div.node.view.${view.tone}`,
    { title: view.generation && `Generation ${view.generation}` },
    el("div", name(view.label), el("div.row", state(view), letters(view))),
    chart(delays, 2, `Delay of ${view.label}`),
    el("div.figure", el("b", duration(view.lag_seconds)), el("span.quiet", plural(view.lag, "offset"))),
    el("div.figure", el("b", rate(view.rate)), el("span.quiet", "applied")),
    view.note && el("p.note", view.note),
  );
}
