// This module sends requests to the server. Paths are relative, so that the console works under any URL prefix.

/**
 * This describes the signed-in token. For a restricted token, `narrowed` says which sagas and queues it may use.
 * `entities` are the kinds of entity that it may read, and `handlers` has, by kind, the handlers that it may call.
 */
export const session = { name: "", scopes: [], csrf: "", database: "", sagas: [], entities: [], handlers: {}, acts_as: null, narrowed: null };

/** A problem is an error response from the server. */
export class Problem extends Error {
  constructor(status, body) {
    super(body?.detail ?? `The server answered ${status}.`);
    Object.assign(this, { status, current: body?.current });
  }
}

/** Raw JSON is text that goes into a request's body exactly as it was typed, so that large numbers are not rounded. */
export class RawJson {
  constructor(text) {
    this.text = text;
  }
}

/** Encodes an id for a path. Browsers remove "." and ".." however they are encoded, so those ids get a NUL. */
export function segment(name) {
  return encodeURIComponent(name) + (/^\.\.?$/.test(name) ? "%00" : "");
}

export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, each]) => [each].flat().map((value) => [name, value]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return text && `?${text}`;
}

/** Returns the JSON at `path`. A list that has another page gets the property `next`, which is that page's cursor. */
export async function get(path, values = {}, signal = undefined) {
  const response = await fetch(path + query(values), { signal });
  const body = await bodyOf(response);
  const link = response.headers.get("Link")?.match(/\?(.*)>/);
  if (link) body.next = new URLSearchParams(link[1]).get("after");
  return body;
}

/** Posts `fields` as JSON. With a `version`, the server acts only if the resource still has that version. */
export async function post(path, fields = {}, version = null) {
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": session.csrf ?? "" };
  if (version != null) headers["If-Match"] = `"${version}"`;
  const parts = Object.entries(fields)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `"${name}":${value instanceof RawJson ? value.text : JSON.stringify(value)}`);
  return bodyOf(await fetch(path, { method: "POST", headers, body: `{${parts}}` }));
}

async function bodyOf(response) {
  if (response.status === 401) location.reload();
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const body = isJson ? JSON.parse(await response.text(), keepDigits) : null;
  if (!response.ok) throw new Problem(response.status, body);
  return body;
}

/** Keeps every digit of an integer that is too large for a JavaScript number. */
function keepDigits(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}
