// Figures as text. One that is not known is a dash, never 0.

const UNKNOWN = "–";
const known = (format) => (value) => (value == null ? UNKNOWN : format(value));
const digits = (value, most) => value.toLocaleString("en", { maximumFractionDigits: most });

export const count = known((value) => digits(value, 0));
export const rate = known((value) => `${digits(value, value < 10 ? 1 : 0)}/s`);
export const recordRate = known((value) => rate(value).replace("/s", " records/s"));
export const plural = (number, thing) => `${count(number)} ${thing}${number === 1 ? "" : "s"}`;
export const offsets = known((value) => plural(value, "offset"));

export const bytes = known((value) => {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${digits(Math.max(value, 0) / 1000 ** power, 1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

export const duration = known((seconds) => {
  if (seconds > 0 && seconds < 0.9995) return `${digits(seconds * 1000, 0)} ms`;
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${digits(Math.max(seconds, 0) / size, seconds < 10 ? 1 : 0)} ${unit}`;
});

export const moment = known((ms) => {
  const date = new Date(ms); // an event's time is whatever its row says
  return isNaN(date) ? `${ms} ms` : `${date.toISOString().slice(0, -5).replace("T", " ")} UTC`;
});
