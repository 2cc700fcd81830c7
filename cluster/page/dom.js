// Filling the templates of index.html. Text is only ever set as text.

export const byId = (id) => document.getElementById(id);

/** The elements below `root`, by their `data-part`. */
export function partsOf(root) {
  const marked = [...root.querySelectorAll("[data-part]")];
  return Object.fromEntries(marked.map((part) => [part.dataset.part, part]));
}

export function fromTemplate(id) {
  const node = document.importNode(byId(id).content.firstElementChild, true);
  return [node, partsOf(node)];
}

/** Hides the node if there is no text. Unchanged text keeps its selection. */
export function write(node, text) {
  node.hidden = !text;
  if (node.textContent !== (text || "")) node.textContent = text || "";
}

/**
 * Returns a function that shows a list of items as the children of `parent`.
 * `create(item)` gives a `{ node, update }`, which lives as long as its key, and so keeps the focus.
 */
export function keyedList(parent, keyOf, create) {
  let views = new Map();
  return (items) => {
    const old = views;
    views = new Map(items.map((item) => [keyOf(item), old.get(keyOf(item)) ?? create(item)]));
    for (const [key, view] of old) if (!views.has(key)) view.node.remove();
    let next = parent.firstElementChild;
    for (const item of items) {
      const { node, update } = views.get(keyOf(item));
      if (node === next) next = next.nextElementSibling;
      else parent.insertBefore(node, next);
      update(item);
    }
  };
}

/** The same for a list of strings, as the items of a `<ul>`. */
export function textList(parent) {
  const show = keyedList(
    parent,
    ([place]) => place,
    () => {
      const node = document.createElement("li");
      return { node, update: ([, text]) => write(node, text) };
    },
  );
  return (texts) => show([...texts.entries()]);
}
