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
  wanted.forEach((each, index) => {
    const existing = parent.childNodes[index];
    const node = matches(existing, each) ? existing : create(parent, each);
    if (node !== existing) existing ? existing.replaceWith(node) : parent.append(node);
    if (each?.tag) update(node, each);
    else if (node.data !== textOf(each)) node.data = textOf(each);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function textOf(value) {
  return value == null || value === false ? "" : visible(value);
}

function matches(node, wanted) {
  if (!wanted?.tag) return node?.nodeType === Node.TEXT_NODE;
  return node?.localName === wanted.tag && node.renderedAttributes?.key === wanted.attributes.key;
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
    else if (PROPERTIES.has(name)) node[name] = value ?? "";
    else if (name === "style") node.style.cssText = value ?? "";
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : visible(value));
  }
}
