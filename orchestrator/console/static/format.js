// This module formats numbers, durations, times and values for display.

import { h } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];
const MAX_VALUE_CHARS = 20000;
const DAY = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const FULL = new Intl.DateTimeFormat("en", { ...DAY, ...CLOCK, second: "2-digit", timeZoneName: "short" });
const MINUTE = new Intl.DateTimeFormat("en", CLOCK);
const SECOND = new Intl.DateTimeFormat("en", { ...CLOCK, second: "2-digit" });
const EXACT = new Intl.DateTimeFormat("en", { ...CLOCK, second: "2-digit", fractionalSecondDigits: 3 });
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const AMOUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 2, maximumSignificantDigits: 3, roundingPriority: "morePrecision" });

export const number = (value) => NUMBER.format(value);
export const amount = (value) => AMOUNT.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const secondsBetween = (from, to) => (new Date(to) - new Date(from)) / 1000;
export const minute = (at) => MINUTE.format(new Date(at));
export const second = (at) => SECOND.format(new Date(at));
export const dateTime = (at) => h("time", { datetime: at, title: at }, FULL.format(new Date(at)));
export const preciseTime = (at) => h("time", { datetime: at, title: at }, EXACT.format(new Date(at)));

export function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? (seconds >= 1 ? ["s", 1] : ["ms", 0.001]);
  const count = Math.max(seconds, 0) / size;
  return `${number(count >= 10 ? Math.round(count) : count)} ${unit}`;
}

export function json(value, maxChars = MAX_VALUE_CHARS, indent = 2) {
  const text = JSON.stringify(value, null, indent);
  return text.length > maxChars ? `${text.slice(0, maxChars)}… (${number(text.length)} characters)` : text;
}

/** Returns whether a value is a JSON object. A very large integer arrives as raw JSON, and is none. */
export const isObject = (value) => typeof value === "object" && value != null && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export const preview = (value) => json(value, 120, 0);

/** Returns a name, and also the token that acted in that name if the two differ, as in "ben via ana". */
export const nameWithToken = (name, via) => (via == null || via === name || name.startsWith(`${via}/`) ? name : `${name} via ${via}`);
