// The panels around the drawing: causes, trends, dead letters and processes.

import { chart, peakOf, spanOf } from "./chart.js";
import { el } from "./dom.js";
import { firstNames, firstRows, shortened } from "./folding.js";
import { toneOfLoop } from "./model.js";
import { bytes, count, duration, moment, plural, rate } from "./words.js";

const FIRST_CAUSES = 4;
const FIRST_LETTERS = 10;
const CAUSE_LENGTH = 600;
const KEY_LENGTH = 100;
const REASON_LENGTH = 300;

const TRENDS = [
  ["Worst view delay", "lag_seconds", duration, 2],
  ["Records into Kafka", "write_rate", rate, 10],
  ["Records into views", "apply_rate", rate, 10],
  ["WAL held", "held_bytes", bytes, 1e6],
];

/** Our messages put commands between backticks. */
const prose = (text) => text.split(/(`cdc [^`\n]*`)/).map((part, index) => (index % 2 ? el("code", part.slice(1, -1)) : part));

export function causes(listed, opened) {
  const [shown, more] = firstRows(listed, FIRST_CAUSES, "causes", opened);
  const card = ({ tone, state, step, at, problem, affects }) => {
    const id = JSON.stringify([state, step, at]);
    const others = affects.filter((name) => name !== at);
    return el(
      `div.card.cause.${tone}`,
      el("div", el("span.state", state), at !== "Kafka" && el("span.at.quiet", at)),
      el(
        "div",
        el("p.reason", shortened(problem ?? "", CAUSE_LENGTH, `reason ${id}`, opened, prose)),
        others.length > 0 && el("p.affects.quiet", "Affects ", firstNames(others, `affects ${id}`, opened)),
      ),
    );
  };
  return [shown.map(card), more];
}

export function tiles(history) {
  return TRENDS.map(([title, field, format, least]) => {
    const points = history.map((each) => [each.ts_ms, each[field]]);
    const known = points.some(([, value]) => value != null);
    return el(
      "div.card.tile",
      el("span.quiet", title),
      el("b", format(points.at(-1)[1])),
      chart(points, least, title),
      el("div.axis.quiet", el("span", `last ${duration(spanOf(points) / 1000)}`), el("span", `peak ${format(known ? peakOf(points) : null)}`)),
    );
  });
}

/** `totals` has the number of dead letters of each view or topic. `place` is the one whose badge was chosen, if any. */
export function deadLetters(letters, totals, { place, opened }) {
  const total = place ? totals.get(place) : [...totals.values()].reduce((sum, each) => sum + each, 0);
  if (!total) return null;
  const listed = letters.filter((each) => !place || each.place === place);
  const [shown, more] = firstRows(listed, FIRST_LETTERS, `letters ${place}`, opened);
  const extent = listed.length
    ? `The newest ${count(shown.length)} of ${count(total)}. \`cdc dlq list\` has them all.`
    : "Their keys and reasons are not shown here. `cdc dlq list` has them.";
  const row = (letter) => {
    const id = JSON.stringify([letter.place, letter.key, letter.live]);
    return [
      [el("span.name", letter.place), !letter.live && el("span.quiet", "in the rebuild")],
      el("div.key", shortened(letter.key, KEY_LENGTH, `key ${id}`, opened)),
      el("div.reason", shortened(letter.reason, REASON_LENGTH, `reason ${id}`, opened)),
      el("time.quiet", moment(letter.ts_ms)),
    ];
  };
  return [
    el(
      "div.heading",
      el("h2", place ? `Dead letters of ${place}` : "Dead letters"),
      total > shown.length && el("span.quiet", prose(extent)),
      place && totals.size > 1 && el("button.inline", { "data-place": "" }, "Show every view and topic"),
    ),
    listed.length > 0 && table(["View or topic", "Key", "Reason", "Time"], shown.map(row), more),
  ];
}

export function processes(listed) {
  const rows = listed.map(({ name, restarts, loops }) => {
    const states = [...new Set(loops.map((loop) => loop.state))].map((state) => {
      const number = loops.filter((loop) => loop.state === state).length;
      return el(`span.state.${toneOfLoop({ state })}`, loops[0].name === name ? state : `${plural(number, "view")} ${state}`);
    });
    return [name, el("div.row", states), count(loops.reduce((sum, loop) => sum + loop.retries, 0)), count(restarts)];
  });
  return [el("div.heading", el("h2", "Processes of this instance")), table(["Process", "State", "Retries", "Restarts"], rows)];
}

function table(headings, rows, footer) {
  const body = rows.map((row) => el("tr", row.map((cell) => el("td", cell))));
  return el("div.card.sheet", el("table", el("thead", el("tr", headings.map((each) => el("th", each)))), el("tbody", body)), footer);
}
