// Calls the server. Paths are relative, so that the console works under any mount.

export const session = { name: "", scopes: [], csrf: "", database: "", sagas: [], acts_as: null, narrowed: null };

export class Problem extends Error {
  constructor(status, body) {
    super(body?.detail ?? `The server answered ${status}.`);
    Object.assign(this, { status, current: body?.current });
  }
}

/** Text that is JSON already, and goes into a body as it was typed. */
export class Typed {
  constructor(text) {
    this.text = text;
  }
}

/** A browser takes "." and ".." out of a path, however they are encoded. */
export function segment(name) {
  return encodeURIComponent(name) + (/^\.\.?$/.test(name) ? "%00" : "");
}

export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, each]) => [each].flat().map((value) => [name, value]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return text && `?${text}`;
}

/** A list has `next`, the cursor of its next page, if it has one. */
export async function get(path, values = {}, signal = undefined) {
  const response = await fetch(path + query(values), { signal });
  const body = await bodyOf(response);
  const link = response.headers.get("Link")?.match(/\?(.*)>/);
  if (link) body.next = new URLSearchParams(link[1]).get("after");
  return body;
}

export async function post(path, fields = {}, version = null) {
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": session.csrf ?? "" };
  if (version != null) headers["If-Match"] = `"${version}"`;
  const parts = Object.entries(fields)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `"${name}":${value instanceof Typed ? value.text : JSON.stringify(value)}`);
  return bodyOf(await fetch(path, { method: "POST", headers, body: `{${parts}}` }));
}

async function bodyOf(response) {
  if (response.status === 401) location.reload();
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const body = isJson ? JSON.parse(await response.text(), keepDigits) : null;
  if (!response.ok) throw new Problem(response.status, body);
  return body;
}

function keepDigits(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}
