// This module describes elements with `h`, and updates the page in place to match, so that focus and scrolling are kept.
// All text is inserted as text nodes. No part of the console parses HTML.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "indeterminate"]);
// Control and text-direction characters could make one text look like another, so they are shown as escapes.
const HIDDEN = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

export function visible(text) {
  return String(text).replace(HIDDEN, (code) => `\\u${code.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Describes an element. `selector` is a tag with classes, as in "p.quiet". Optional attributes and the children follow. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !("tag" in rest[0]) ? rest.shift() : {};
  const names = [...classes, given.class].filter(Boolean).join(" ");
  return { tag, attributes: { ...given, class: names || null }, children: rest };
}

/** Updates the children of `parent` to match `content`, and reuses the nodes that are already there. */
export function render(parent, ...content) {
  const wanted = content.flat(Infinity);
  // A null or false child becomes an empty text node, so that its siblings keep their nodes when it appears.
  const keys = new Set(wanted.map((each) => each?.attributes?.key).filter((key) => key != null));
  const present = new Set(keys.size ? [...parent.childNodes].map(keyOf) : []);
  wanted.forEach((each, index) => {
    // A node that stays is never moved, because it would lose the focus. Others are removed or inserted before it.
    const key = each?.attributes?.key;
    const isComing = () => key != null && present.has(key) && parent.childNodes[index] && !keys.has(keyOf(parent.childNodes[index]));
    while (isComing()) parent.childNodes[index].remove();
    const existing = parent.childNodes[index];
    const node = matches(existing, each) ? existing : create(parent, each);
    if (!existing) parent.append(node);
    else if (node !== existing) keys.has(keyOf(existing)) && !present.has(key ?? null) ? existing.before(node) : existing.replaceWith(node);
    if (each?.tag) update(node, each);
    else setText(node, textOf(each));
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.renderedAttributes?.key;

/** Text that has only grown is appended to, which keeps a selection in it. */
function setText(node, text) {
  const before = node.data;
  if (text === before) return;
  if (text.startsWith(before)) node.appendData(text.slice(before.length));
  else node.data = text;
}

function textOf(value) {
  return value == null || value === false ? "" : visible(value);
}

function matches(node, wanted) {
  if (!wanted?.tag) return node?.nodeType === Node.TEXT_NODE;
  return node?.localName === wanted.tag && keyOf(node) === wanted.attributes.key;
}

function create(parent, wanted) {
  if (!wanted?.tag) return document.createTextNode("");
  const isDrawing = wanted.tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, wanted.tag) : document.createElement(wanted.tag);
}

function update(node, { attributes, children }) {
  const before = node.renderedAttributes ?? {};
  node.renderedAttributes = attributes;
  render(node, children);
  for (const name of new Set([...Object.keys(attributes), ...Object.keys(before)])) {
    const value = attributes[name];
    if (name === "key" || (value === before[name] && name !== "checked")) continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (PROPERTIES.has(name)) {
      // Assigning even the same value would clear a date that is half typed.
      if (node[name] !== (value ?? "") || node.localName === "option") node[name] = value ?? "";
    } else if (name === "style") node.style.cssText = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : visible(value));
  }
}
