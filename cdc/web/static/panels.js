// The panels around the drawing: problems, trends, dead letters and processes.

import { chart, peakOf, spanOf } from "./chart.js";
import { el } from "./dom.js";
import { toneOfLoop } from "./model.js";
import { bytes, count, duration, moment, plural, rate } from "./words.js";

const SHOWN_NAMES = 4;
const SHOWN_PROBLEMS = 6;

const TRENDS = [
  ["Worst view delay", "lag_seconds", duration, 2],
  ["Records into Kafka", "write_rate", rate, 10],
  ["Records into views", "apply_rate", rate, 10],
  ["WAL held", "held_bytes", bytes, 1e6],
];

/** Our messages put commands between backticks. */
const prose = (text) => text.split(/(`cdc [^`\n]*`)/).map((part, index) => (index % 2 ? el("code", part.slice(1, -1)) : part));

export function attention(problems) {
  const more = problems.length - SHOWN_PROBLEMS;
  return [
    problems.slice(0, SHOWN_PROBLEMS).map(({ tone, why, names }) => {
      const rest = names.length > SHOWN_NAMES ? ` and ${count(names.length - SHOWN_NAMES)} more` : "";
      return el(`div.card.problem.${tone}`, el("b", names.slice(0, SHOWN_NAMES).join(", ") + rest), el("p", prose(why)));
    }),
    more > 0 && el("p.quiet", prose(`And ${count(more)} more, which \`cdc status\` lists.`)),
  ];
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

export function deadLetters(letters, total) {
  const unlisted = "Their keys and reasons are not shown here. `cdc dlq list` has them.";
  if (!letters.length) return total ? el("div.heading", el("h2", "Dead letters"), el("span.quiet", prose(unlisted))) : null;
  const extent = total > letters.length ? `The newest ${letters.length} of ${count(total)}. \`cdc dlq list\` has them all.` : "";
  return [
    el("div.heading", el("h2", "Dead letters"), el("span.quiet", prose(extent))),
    table(
      ["View or topic", "Key", "Reason", "Refused"],
      letters.map((each) => [each.place, el("div.data", el("code", each.key)), el("div.data", each.reason), el("time.quiet", moment(each.ts_ms))]),
    ),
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

function table(headings, rows) {
  const body = rows.map((row) => el("tr", row.map((cell) => el("td", cell))));
  return el("div.card.sheet", el("table", el("thead", el("tr", headings.map((each) => el("th", each)))), el("tbody", body)));
}
