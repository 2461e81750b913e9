// This module converts between ISO 8601 times and what a form holds: a time on the clock, and its zone.
// The zone is "local" for that of the browser, an offset such as "+02:00" or "Z", or "" for none.

const ISO = /^(.*?\d\d:\d\d)(?:(:\d\d)(?:\.\d+)?)?(Z|[-+]\d\d:\d\d)?$/;
const two = (number) => String(number).padStart(2, "0");

/** Returns the `text` and the `zone` with which a field of this format begins, given its default if it has one. */
export function splitTime(format, initial) {
  if (format === "date") return { text: typeof initial === "string" ? initial : "", zone: "" };
  const [, clock, seconds = ":00", zone = ""] = (typeof initial === "string" && initial.match(ISO)) || [];
  // A time of day without a date seldom has a zone, and Python cannot compare one that has with one that has not.
  if (!clock) return { text: "", zone: format === "date-time" ? "local" : "" };
  return { text: clock + (seconds === ":00" ? "" : seconds), zone };
}

/** Returns the zones to choose from, as pairs of a value and a name. `given` is that of the field's default. */
export function zones(given) {
  const known = [["local", Intl.DateTimeFormat().resolvedOptions().timeZone], ["Z", "UTC"], ["", "no time zone"]];
  if (known[0][1] === "UTC") known[0][1] = "your zone (UTC)";
  return known.some(([value]) => value === given) ? known : [[given, `UTC${given}`], ...known];
}

export function withZone(format, text, zone) {
  if (format === "date") return text;
  const clock = /(^|T)\d\d:\d\d$/.test(text) ? `${text}:00` : text;
  if (zone !== "local") return clock + zone;
  // The offset is the one on that day, which may differ from today's.
  const minutes = -(format === "time" ? new Date() : new Date(text)).getTimezoneOffset();
  return `${clock}${minutes < 0 ? "-" : "+"}${two(Math.trunc(Math.abs(minutes) / 60))}:${two(Math.round(Math.abs(minutes) % 60))}`;
}
