// This module has the links, cards, tables and forms that several pages share.

import { query, segment } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";

export const pageUrl = (page, name = null, values = {}) =>
  `#/${page}${name == null ? "" : `/${segment(name)}`}${query(values)}`;
export const link = (page, name) => h("a", { href: pageUrl(page, name) }, name);
export const entityLink = ({ entity, key }, text = key) => h("a", { href: pageUrl("entities", `${entity}:${key}`) }, text);
export const badge = (status) => h("span.badge", { class: status }, status);
export const card = (title, ...content) => h("section.card", { "aria-label": title }, h("h2", title), content);
export const heading = (title, ...beside) => h("div.row.apart", h("h1", title), h("div.row", beside));
export const empty = (title, ...advice) => h("div.empty", h("h2", title), h("p", advice));
export const notice = (tone, ...content) => h("div.notice", { class: tone }, content);
export const code = (text) => h("code", text);
export const block = (text) => h("pre", { tabindex: 0 }, text);

export function labels(pairs, page = "runs") {
  return Object.entries(pairs).map(([name, value]) =>
    h("a.chip", { href: pageUrl(page, null, { label: `${name}=${value}` }) }, `${name}=${value}`));
}

/** Returns a list of names and values. A name without a value is left out. */
export function definitionList(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h("dl", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function legend(counts) {
  const entries = Object.entries(counts);
  return h("span.legend", entries.map(([tone, count]) => h("span", { class: tone }, `${number(count)} ${tone}`)));
}

/** Returns a table. `columns` maps each heading to a function of the row. A heading that starts with # is for numbers. */
export function table(columns, rows, attributes = () => ({})) {
  const heads = Object.keys(columns).map((name) => ({ text: name.replace(/^#/, ""), class: name[0] === "#" ? "number" : null }));
  const cells = (row) => Object.values(columns).map((cell, index) =>
    h("td", { class: heads[index].class, "data-label": heads[index].text.trim() || null }, cell(row)));
  return h("div.scroll", h("table",
    h("thead", h("tr", heads.map((head) => h("th", { class: head.class, scope: "col" }, head.text)))),
    h("tbody", rows.map((row) => h("tr", attributes(row), cells(row))))));
}

/** Returns a form of filters that keeps its values in the URL. A field has a `label`, and may have `choices` or `hints`. */
export function filters(page, values, fields) {
  const apply = (form) => (location.hash = pageUrl(page, null, { ...values, ...entriesOf(form), after: null }));
  const onsubmit = (event) => {
    event.preventDefault();
    apply(event.target);
  };
  const isFiltered = Object.keys(values).some((name) => name !== "after");
  return h("form.filters", { role: "search", onsubmit },
    Object.entries(fields).map(([name, field]) => h("label", field.label, control(name, field, values[name], apply))),
    h("div.row", h("button", "Filter"), isFiltered && h("a", { href: pageUrl(page) }, "Clear")));
}

function entriesOf(form) {
  const entries = [...new FormData(form)];
  return Object.fromEntries(entries.map(([name, text]) => [name, name === "label" ? text.split(/,\s+(?=[^,=]+=)/) : text]));
}

function control(name, { choices, hints, placeholder }, given, apply) {
  const value = [given ?? ""].flat().join(", ");
  if (choices) {
    const options = [h("option", { value: "" }, "any"), choices.map((each) => h("option", { value: each }, each))];
    return h("select", { name, value, onchange: (event) => apply(event.target.form) }, options);
  }
  return [
    h("input", { name, value, placeholder, list: hints && `${name}-hints`, autocomplete: "off", autocapitalize: "off" }),
    hints && h("datalist", { id: `${name}-hints` }, hints.map((each) => h("option", { value: each }))),
  ];
}

/** Returns the links to a list's first and next page. `cursor` names the URL's parameter that has the list's place. */
export function pager(page, values, next, name = null, cursor = "after") {
  const to = (after) => pageUrl(page, name, { ...values, [cursor]: after });
  return (values[cursor] != null || next != null) && h("nav.row.apart", { "aria-label": "Pages" },
    h("span", values[cursor] != null && h("a", { href: to(null) }, "← First page")),
    next != null && h("a", { href: to(next), rel: "next" }, "Next page →"));
}
