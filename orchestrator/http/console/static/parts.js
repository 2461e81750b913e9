// What several pages are made of.

import { query, segment } from "./api.js";
import { h } from "./dom.js";
import { number } from "./words.js";

export const address = (page, name = null, values = {}) =>
  `#/${page}${name == null ? "" : `/${segment(name)}`}${query(values)}`;
export const link = (page, name) => h("a", { href: address(page, name) }, name);
export const badge = (status) => h("span.badge", { class: status }, status);
export const card = (title, ...content) => h("section.card", { "aria-label": title }, h("h2", title), content);
export const heading = (title, ...beside) => h("div.row.apart", h("h1", title), h("div.row", beside));
export const empty = (title, ...advice) => h("div.empty", h("h2", title), h("p", advice));
export const notice = (tone, ...content) => h("div.notice", { class: tone }, content);
export const code = (text) => h("code", text);
export const block = (text) => h("pre", { tabindex: 0 }, text);

export function labels(pairs, page = "runs") {
  return Object.entries(pairs).map(([name, value]) =>
    h("a.chip", { href: address(page, null, { label: `${name}=${value}` }) }, `${name}=${value}`));
}

/** Those without a value are left out. */
export function terms(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h("dl", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function legend(counts) {
  const entries = Object.entries(counts);
  return h("span.legend", entries.map(([tone, count]) => h("span", { class: tone }, `${number(count)} ${tone}`)));
}

/** `columns` has a function of the row for each heading. One that begins with # holds numbers. */
export function table(columns, rows, attributes = () => ({})) {
  const heads = Object.keys(columns).map((name) => ({ text: name.replace(/^#/, ""), class: name[0] === "#" ? "number" : null }));
  const cells = (row) => Object.values(columns).map((cell, index) =>
    h("td", { class: heads[index].class, "data-label": heads[index].text.trim() || null }, cell(row)));
  return h("div.scroll", h("table",
    h("thead", h("tr", heads.map((head) => h("th", { class: head.class, scope: "col" }, head.text)))),
    h("tbody", rows.map((row) => h("tr", attributes(row), cells(row))))));
}

/** A form that keeps its fields in the URL. A field has a `label`, and may have `choices` or `hints`. */
export function filters(page, values, fields) {
  const apply = (form) => (location.hash = address(page, null, { ...values, ...entriesOf(form), after: null }));
  const onsubmit = (event) => {
    event.preventDefault();
    apply(event.target);
  };
  const isFiltered = Object.keys(values).some((name) => name !== "after");
  return h("form.filters", { role: "search", onsubmit },
    Object.entries(fields).map(([name, field]) => h("label", field.label, control(name, field, values[name], apply))),
    h("div.row", h("button", "Filter"), isFiltered && h("a", { href: address(page) }, "Clear")));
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

export function pager(page, values, next, name = null) {
  const to = (after) => address(page, name, { ...values, after });
  return (values.after != null || next != null) && h("nav.row.apart", { "aria-label": "Pages" },
    h("span", values.after != null && h("a", { href: to(null) }, "← First page")),
    next != null && h("a", { href: to(next), rel: "next" }, "Next page →"));
}
