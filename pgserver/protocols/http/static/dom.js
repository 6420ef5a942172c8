// Changes the page in place, so that a selection or the focus survives each poll.
// Text from the daemon enters the page through `write` and attributes only, as text.

export const byId = (id) => document.getElementById(id);
export const byPosition = (_, index) => index;

export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) write(root.querySelector(`.${name}`), text);
}

/** Give `parent` one copy of a template for each item, keeping the copies whose key is still there. */
export function mirror(parent, template, items, keyOf, draw) {
  const unused = new Map([...parent.children].map((child) => [child.key, child]));
  const children = items.map((item, index) => {
    const key = keyOf(item, index);
    const child = unused.get(key) ?? byId(template).content.firstElementChild.cloneNode(true);
    unused.delete(key);
    child.key = key;
    return child;
  });
  for (const child of unused.values()) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    draw(child, items[index]);
  });
}
