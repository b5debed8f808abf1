// Views describe their elements with `h`, and `render` changes only what differs from the page. So an update keeps
// the focus, the selection, scroll positions and open <details>. Any other child is text: nothing is parsed as HTML.

class Description {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

const PROPERTIES = new Set(["checked", "value", "chart"]); // these and the event handlers are not attributes
const rendered = new WeakMap(); // the key and the props that each node was last given

/** Describe an element. `props.key` tells it from its siblings, where those may come, go or change places. */
export function h(tag, props, ...children) {
  return new Description(tag, props, children);
}

/** Make `children` the content of `parent`. Arrays are flattened, and null, undefined, false and "" are left out. */
export function render(parent, ...children) {
  const focused = document.activeElement;
  updateChildren(parent, children);
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true }); // it lost the focus by changing places
  }
}

/** Tell a screen reader of something that happened. */
export function announce(text) {
  document.getElementById("announcer").textContent = text;
}

function updateChildren(parent, children) {
  const wanted = byKey(children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = rendered.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }

  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const isElement = child instanceof Description;
    const node = kept.get(key) ?? (isElement ? document.createElement(child.tag) : document.createTextNode(""));
    if (isElement) updateElement(node, child);
    else updateText(node, String(child));
    rendered.set(node, { key, props: child.props });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function byKey(children) {
  const counts = new Map();
  const keyed = new Map();
  for (const child of children) {
    const kind = child instanceof Description ? `${child.tag} ${child.props.key ?? ""}` : "text";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    keyed.set(`${counts.get(kind)} ${kind}`, child);
  }
  return keyed;
}

function updateText(node, text) {
  if (text === node.data) return;
  if (text.startsWith(node.data))
    node.appendData(text.slice(node.length)); // a selection in it survives
  else node.data = text;
}

function updateElement(node, { tag, props, children }) {
  const isCustom = tag.includes("-"); // a custom element makes its own children
  if (!isCustom) updateChildren(node, children);

  const before = rendered.get(node)?.props ?? {};
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || value === before[name]) continue;
    if (name === "value" && node.value === value) continue; // it was typed, and setting it would end a composition
    if (PROPERTIES.has(name) || name.startsWith("on")) node[name] = value ?? null;
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
}
