// The list of conversations.

import { byId, fromTemplate, keyedList, partsOf, write } from "../dom.js";
import { allConversations, onChange, remove } from "./store.js";

const list = byId("list");
let current = null;

function entryView({ id, title }) {
  const [node, parts] = fromTemplate("entry");
  parts.link.href = `#/chat/${id}`;
  write(parts.link, title);
  parts.remove.ariaLabel = `Delete ${title}`;
  parts.remove.addEventListener("click", async () => {
    if (confirm(`Delete “${title}”?`)) await remove(id);
  });
  const update = () => {
    parts.link.ariaCurrent = id === current ? "page" : null;
  };
  return { node, update };
}

const showEntries = keyedList(partsOf(list).entries, ({ id }) => id, entryView);

export async function showList(id) {
  current = id;
  showEntries(await allConversations());
}

onChange(({ listed }) => listed && showList(current));
list.addEventListener("click", ({ target }) => target.closest("a") && list.hidePopover());
