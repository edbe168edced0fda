// Long lists and texts show their start, and a button that says how much more there is.
// `opened` holds the ids of those that the user has unfolded.

import { el } from "./dom.js";
import { count } from "./words.js";

const FIRST_NAMES = 4;

const button = (kind, id, opened, words) =>
  el(`button.${kind}`, { "data-fold": id, "aria-expanded": opened.has(id) }, opened.has(id) ? "Show less" : words);

/** Returns the rows to show, and the button if one is needed. */
export function firstRows(rows, most, id, opened) {
  if (rows.length <= most) return [rows, null];
  return [opened.has(id) ? rows : rows.slice(0, most), button("more", id, opened, `Show all ${count(rows.length)}`)];
}

export function firstNames(names, id, opened) {
  const shown = opened.has(id) ? names : names.slice(0, FIRST_NAMES);
  const more = names.length > FIRST_NAMES && [" ", button("inline", id, opened, `and ${count(names.length - FIRST_NAMES)} more`)];
  return [shown.map((name, index) => [index > 0 && ", ", el("bdi", name)]), more];
}

export function shortened(text, most, id, opened, format = (plain) => plain) {
  const characters = [...text];
  const part = (shown) => el("bdi", { dir: "ltr" }, format(shown));
  if (characters.length <= most) return part(text);
  const shown = opened.has(id) ? text : `${characters.slice(0, most).join("")}…`;
  return [part(shown), " ", button("inline", id, opened, `Show all ${count(characters.length)} characters`)];
}
