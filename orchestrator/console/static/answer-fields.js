// This module turns the JSON Schema of an answer into a tree of fields, and turns what they hold back into JSON.
//
// A field holds what has been typed into it, so a refresh of the page loses nothing. Only the server checks an answer.
// JSON is put together as text, so that large numbers are not rounded.

import { Problem } from "./api.js";
import { isObject } from "./format.js";
import { splitTime, withZone } from "./time-zones.js";

// A schema may refer to itself. What is deeper, or comes after this many fields, is typed as JSON.
const MAX_DEPTH = 8;
const MAX_FIELDS = 200;
const MAX_FIRST_ITEMS = 5;
const TIME_FORMATS = ["date", "time", "date-time"];
const NUMBER = /^\+?(-?)0*(\d*)(?:\.(\d*))?([eE][-+]?\d+)?$/;

/** Returns the field for a whole answer. */
export const answerField = (schema) => fieldOf(schema, { root: schema, depth: 0, count: { fields: 0 } }, { label: "Answer", isRequired: true });

/** Returns a field in which any JSON can be typed. */
export const jsonField = (text) => ({ kind: "json", label: "Answer", isRequired: true, schema: {}, text });

/** Returns the JSON text of what a field holds, or undefined if it is empty and the answer should leave it out. */
export function jsonOf(field) {
  const text = field.isIncluded === false ? undefined : WRITERS[field.kind](field);
  // Leaving a field out would bring back the default that has been cleared.
  if (text === undefined && field.isNullable && (field.isRequired || field.schema.default != null)) return "null";
  return text === undefined && field.kind === "text" && field.schema.default ? '""' : text;
}

const WRITERS = {
  boolean: ({ text }) => text || undefined,
  choice: ({ text }) => text || undefined,
  text: ({ text }) => (text ? JSON.stringify(text) : undefined),
  decimal: ({ text }) => (text.trim() ? JSON.stringify(text.trim()) : undefined),
  number({ text }) {
    if (!text.trim()) return undefined;
    const [, sign, whole, fraction, exponent = ""] = text.trim().match(NUMBER) ?? [];
    // What is no number is sent as text, and the server says what is wrong with it.
    if (sign === undefined || !/^[-+]?\.?\d/.test(text.trim())) return JSON.stringify(text);
    return `${sign}${whole || 0}${fraction ? `.${fraction}` : ""}${exponent}`;
  },
  time({ text, zone, schema, initial }) {
    const before = splitTime(schema.format, initial);
    // A default may be more precise than the browser's control.
    return text ? JSON.stringify(text === before.text && zone === before.zone ? initial : withZone(schema.format, text, zone)) : undefined;
  },
  object(field) {
    const pairs = field.members.map(([name, member]) => [JSON.stringify(name), jsonOf(member)]);
    return `{${pairs.filter(([, text]) => text !== undefined).map((pair) => pair.join(": ")).join(", ")}}`;
  },
  list: ({ items }) => `[${items.map((item) => jsonOf(item) ?? "null").join(", ")}]`,
  json({ text, label }) {
    if (!text.trim()) return undefined;
    try {
      JSON.parse(text);
    } catch {
      throw new Problem(0, { detail: `${label} is not JSON. Text needs its double quotes, as in "done".` });
    }
    return text;
  },
};

function fieldOf(given, scope, { label, isRequired, initial: inherited }) {
  const { schema, isNullable } = simplified(given, scope.root);
  const initial = inherited === undefined ? schema.default : inherited;
  const kind = scope.depth > MAX_DEPTH || ++scope.count.fields > MAX_FIELDS ? "json" : kindOf(schema);
  // The title of a definition names its class, and says less than the name of the property does.
  const field = { kind, schema, isNullable, isRequired, initial, label: (scope.depth && given?.title) || label };
  if (kind === "object" || kind === "list") {
    const isOptional = isNullable || (!isRequired && kind === "object" && initial === undefined);
    const inner = (count) => ({ root: scope.root, depth: scope.depth + 1, count });
    // An optional part gets its fields only once it is wanted, since it may contain its own type.
    field.include = (count = { fields: 0 }) => {
      if (!field.members && !field.items) (kind === "object" ? addMembers : addItems)(field, inner(count));
      field.isIncluded = true;
    };
    Object.assign(field, { isOptional, isIncluded: false });
    if (!isOptional || initial != null) field.include(scope.count);
    return field;
  }
  if (kind === "time") return { ...field, ...splitTime(schema.format, initial) };
  const choices = kind === "choice" ? schema.enum.map((each) => ({ json: JSON.stringify(each), value: each })) : null;
  const isPlain = typeof initial === "string" && ["text", "decimal", "number"].includes(kind);
  const text = initial == null ? "" : isPlain ? initial : JSON.stringify(initial, null, kind === "json" ? 2 : 0);
  return { ...field, choices, text: text || (choices?.length === 1 && isRequired && !isNullable ? choices[0].json : "") };
}

function addMembers(field, scope) {
  const { schema: { properties, required = [] }, initial } = field;
  field.members = Object.entries(properties).map(([name, schema]) => [name, fieldOf(schema, scope, {
    label: name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase()),
    isRequired: required.includes(name),
    initial: isObject(initial) && Object.hasOwn(initial, name) ? initial[name] : undefined,
  })]);
}

function addItems(field, scope) {
  const item = (initial, count) => fieldOf(field.schema.items ?? {}, { ...scope, count }, { label: "An item", isRequired: true, initial });
  const first = Array.isArray(field.initial) ? field.initial : Array.from({ length: Math.min(field.schema.minItems ?? 0, MAX_FIRST_ITEMS) });
  field.items = first.map((initial) => item(initial, scope.count));
  field.add = () => field.items.push(item(undefined, { fields: 0 }));
}

function kindOf(schema) {
  if (Array.isArray(schema.enum)) return "choice";
  if (schema.isDecimal) return "decimal";
  if (schema.anyOf || schema.oneOf || schema.allOf || schema.$ref) return "json";
  switch (schema.type) {
    case "boolean": return "boolean";
    case "integer": case "number": return "number";
    case "string": return TIME_FORMATS.includes(schema.format) ? "time" : "text";
    case "object": return Object.keys(schema.properties ?? {}).length ? "object" : "json";
    case "array": return schema.prefixItems ? "json" : "list";
    default: return "json";
  }
}

/** Follows a schema's references, takes null out of its alternatives, and writes constants as an `enum`. */
function simplified(given, root, depth = 0) {
  if (!isObject(given) || depth > MAX_DEPTH) return { schema: {}, isNullable: false };
  const merged = (inner, keyword, isNullable = false) => {
    const { [keyword]: _, ...rest } = given;
    const found = simplified({ ...inner, ...rest }, root, depth + 1);
    return { schema: found.schema, isNullable: isNullable || found.isNullable };
  };
  if (given.$ref) return merged(target(given.$ref, root), "$ref");
  if (given.allOf?.length === 1) return merged(given.allOf[0], "allOf");
  if ("const" in given) return merged({ enum: [given.const] }, "const");
  if (Array.isArray(given.type)) return merged({ anyOf: given.type.map((type) => ({ type })) }, "type");
  const keyword = given.anyOf ? "anyOf" : "oneOf";
  if (!given[keyword]) return { schema: given, isNullable: false };
  const others = given[keyword].filter((each) => each.type !== "null");
  const isNullable = others.length < given[keyword].length;
  if (others.length === 1) return merged(others[0], keyword, isNullable);
  const choices = others.map((each) => (each.$ref ? target(each.$ref, root) : each)).map((each) => each?.enum ?? (each?.const === undefined ? null : [each.const]));
  if (choices.length && choices.every(Boolean)) return merged({ enum: choices.flat() }, keyword, isNullable);
  // This is how pydantic describes a Decimal, which keeps all its digits only as text.
  if (others.length === 2 && others[0].type === "number" && others[1].type === "string") return merged({ ...others[0], isDecimal: true }, keyword, isNullable);
  return { schema: given, isNullable };
}

/** Returns the part of the schema that a `$ref` points to, or undefined if that is anywhere else. */
function target(reference, root) {
  if (!/^#(\/|$)/.test(reference)) return undefined;
  const names = reference.split("/").slice(1).map((name) => name.replaceAll("~1", "/").replaceAll("~0", "~"));
  return names.reduce((part, name) => (part != null && Object.hasOwn(part, name) ? part[name] : undefined), root);
}
