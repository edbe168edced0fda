// Makes and updates elements. Whatever is not an element becomes a text node, so no data is ever parsed as markup.

const SVG_TAGS = new Set(["svg", "path"]);
// Control and format characters, which are invisible or reorder the text after them. Scripts and emoji need the joiners.
const UNPRINTABLE = /(?![\n\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const escaped = (character) => character.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** `spec` is a tag with its classes, as in "div.node.bad". A plain object among the parts holds attributes. */
export function el(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) {
      for (const [name, value] of Object.entries(part)) if (value != null) node.setAttribute(name, value);
    } else if (part) {
      node.append(typeof part === "string" ? part.replace(UNPRINTABLE, escaped) : part);
    }
  }
  return node;
}

/** Changes only what differs, so that a selection, a tooltip and the focus outlast an update. */
export function show(parent, ...parts) {
  updateChildren(parent, el("div", parts));
}

function updateChildren(parent, model) {
  const wanted = [...model.childNodes];
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => (present[index] ? update(present[index], node) : parent.append(node)));
}

function update(node, model) {
  if (node.nodeName !== model.nodeName) {
    node.replaceWith(model);
  } else if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
  } else {
    for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    updateChildren(node, model);
  }
}
