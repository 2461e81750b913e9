// This module draws the fields of an answer. Each control writes what is typed into its field.

import { h } from "./dom.js";
import { splitTime, zones } from "./time-zones.js";

const LIMITS = {
  minimum: "at least", exclusiveMinimum: "above", maximum: "at most", exclusiveMaximum: "below", multipleOf: "a multiple of",
};
const INPUT_TYPES = { date: "date", time: "time", "date-time": "datetime-local" };
const PLACEHOLDERS = { duration: "PT1H30M", email: "name@example.com", uri: "https://…" };
const ids = new WeakMap();
let lastId = 0;

/** Returns the controls of a field, with its label and its description. */
export function controls(field, redraw, label = field.label) {
  if (!ids.has(field)) ids.set(field, `field-${++lastId}`);
  const id = ids.get(field);
  const help = helpOf(field);
  const about = help && h("small.quiet", { id: `${id}-help` }, help);
  const described = { "aria-describedby": help ? `${id}-help` : null };
  if (field.kind === "object" || field.kind === "list") return group(field, { id, label, about }, redraw);
  const optional = (field.isNullable || !field.isRequired) && field.initial == null && h("span.optional", " optional");
  if (field.kind === "boolean") return h("fieldset.field", { key: id, ...described }, h("legend", label, optional), radios(field, id), about);
  const shared = { id, value: field.text, ...described, oninput: ({ target }) => { field.text = target.value; } };
  return h("div.field", { key: id, class: field.kind }, h("div", h("label", { for: id }, label), optional), INPUTS[field.kind](field, shared, label), about);
}

const INPUTS = {
  choice: ({ choices, isNullable, initial }, shared) => h("select", shared,
    (isNullable || initial == null) && h("option", { value: "" }, isNullable ? "None" : "Choose…"),
    choices.map(({ json, value }) => h("option", { value: json }, typeof value === "string" && value ? value : json))),
  text: ({ schema: { format } }, shared) => (format
    ? h("input", { ...shared, placeholder: Object.hasOwn(PLACEHOLDERS, format) ? PLACEHOLDERS[format] : format, autocapitalize: "off" })
    : h("textarea.prose", { ...shared, rows: 1 })),
  // A phone's keyboard for numbers may have no minus sign.
  number: ({ schema }, shared) => h("input", { ...shared, inputmode: (schema.minimum ?? schema.exclusiveMinimum) >= 0 && "decimal" }),
  decimal: (field, shared) => INPUTS.number(field, shared),
  time(field, shared, label) {
    const { format } = field.schema;
    const first = splitTime(format, field.initial);
    return h("div.row",
      h("input", { ...shared, type: INPUT_TYPES[format], step: /:\d\d:/.test(first.text) && 1 }),
      format !== "date" && h("select", { value: field.zone, "aria-label": `Time zone of ${label}`, oninput: ({ target }) => { field.zone = target.value; } },
        zones(first.zone).map(([value, name]) => h("option", { value }, name))));
  },
  json: (_, shared) => h("textarea", { ...shared, rows: 2, spellcheck: "false", autocapitalize: "off" }),
};

function radios(field, name) {
  const mayBeEmpty = field.isNullable || (!field.isRequired && field.initial == null);
  const options = [["true", "Yes"], ["false", "No"], ...(mayBeEmpty ? [["", "Neither"]] : [])];
  return h("div.row", options.map(([value, text]) =>
    h("label.option", h("input", { type: "radio", name, checked: field.text === value, oninput: () => { field.text = value; } }), text)));
}

function group(field, { id, label, about }, redraw) {
  const toggle = ({ target }) => {
    if (target.checked) field.include();
    else field.isIncluded = false;
    redraw();
  };
  const title = field.isOptional ? h("label.option", h("input", { type: "checkbox", checked: field.isIncluded, oninput: toggle }), label) : label;
  return h("fieldset.group", { key: id }, h("legend", title), about,
    field.isIncluded && (field.kind === "list" ? items(field, id, label, redraw) : h("div.fields", field.members.map(([, member]) => controls(member, redraw)))));
}

function items(field, id, label, redraw) {
  const add = () => {
    field.add();
    redraw();
    document.getElementById(`${id}-add`).previousElementSibling.querySelector("input, select, textarea")?.focus();
  };
  const remove = (index) => {
    field.items.splice(index, 1);
    redraw();
    document.getElementById(`${id}-add`).focus();
  };
  return [
    field.items.map((item, index) => h("div.item", { key: item },
      controls(item, redraw, `${label} ${index + 1}`),
      h("button.plain", { type: "button", onclick: () => remove(index), "aria-label": `Remove ${label} ${index + 1}` }, "Remove"))),
    h("button", { type: "button", key: "add", id: `${id}-add`, onclick: add, disabled: field.items.length >= field.schema.maxItems, "aria-label": `Add to ${label}` }, "Add"),
  ];
}

function helpOf({ kind, schema }) {
  const limits = Object.entries(LIMITS).filter(([name]) => name in schema).map(([name, words]) => `${words} ${JSON.stringify(schema[name])}`);
  const what = { number: schema.type === "integer" ? "A whole number" : "A number", decimal: "A number", json: "JSON" }[kind];
  return [schema.description?.replace(/[^.!?]$/, "$&."), what && `${[what, ...limits].join(", ")}.`].filter(Boolean).join(" ");
}
