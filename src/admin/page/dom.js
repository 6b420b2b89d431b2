// Building elements, and bringing the page up to date without disturbing whoever is using it.
// Callers choose some of the text, so everything goes into the page as a text node and never as HTML.

/**
 * @typedef {Node | string | false | null | undefined} Child
 * @typedef {Child | Child[]} Content
 * @typedef {Record<string, string>} Attributes
 */

const SVG = "http://www.w3.org/2000/svg";

/** @param {string} id */
export const $ = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Creates an HTML or SVG element. One with a `data-key` keeps its identity from one update to the next.
 * @param {string} name
 * @param {Attributes} attributes
 * @param {Content[]} children
 */
export function h(name, attributes, ...children) {
  const isDrawing = name === "svg" || name === "path";
  const element = isDrawing ? document.createElementNS(SVG, name) : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

/**
 * A button that acts once for a double click, whose second half may land on another row.
 * @param {string} label
 * @param {() => unknown} action
 * @param {Attributes} attributes
 */
export function button(label, action, attributes = {}) {
  const element = h("button", attributes, label);
  element.onclick = (event) => {
    if (event.detail <= 1) action();
  };
  return element;
}

/** @type {EventTarget | null} */
let pressed = null;
addEventListener("pointerdown", (event) => (pressed = event.target));
for (const release of ["pointerup", "pointercancel"]) addEventListener(release, () => (pressed = null));

/**
 * Whether a click or a selection is under way in a node, so that moving the node would end it.
 * @param {Node} node
 */
function isHeld(node) {
  const selection = getSelection();
  const isSelected = selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
  return isSelected || (pressed instanceof Node && node.contains(pressed));
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element && node.getAttribute("data-key")) || "";

/**
 * Makes an element hold these children, and changes only what differs.
 * @param {string} id
 * @param {Content[]} children
 */
export function fill(id, ...children) {
  updateChildren($(id), h("div", {}, ...children));
}

/**
 * @param {Element} parent
 * @param {Element} model
 */
function updateChildren(parent, model) {
  const wanted = [...model.childNodes];
  /** @param {Node} node */
  const kindOf = (node) => `${node.nodeName} ${keyOf(node)}`;
  const unused = Map.groupBy(parent.childNodes, kindOf);
  const children = wanted.map((next) => {
    const old = unused.get(kindOf(next))?.shift();
    if (old) update(old, next);
    return old ?? next;
  });
  // Rows stay where they are while the operator clicks or selects among them.
  if (parent.matches("tbody, #routes") && isHeld(parent)) return;
  for (const left of [...unused.values()].flat()) left.remove();
  // An element that is moved loses the focus, so the others are moved around the one that has it.
  let position = parent.firstChild;
  for (const child of children) {
    if (child === position || child.contains(document.activeElement)) position = child.nextSibling;
    else parent.insertBefore(child, position);
  }
}

/**
 * @param {Node} old
 * @param {Node} next
 */
function update(old, next) {
  if (!(old instanceof Element && next instanceof Element)) {
    if (old.nodeValue !== next.nodeValue && !isHeld(old)) old.nodeValue = next.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old instanceof HTMLElement && next instanceof HTMLElement) old.onclick = next.onclick;
  updateChildren(old, next);
}
