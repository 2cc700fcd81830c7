// The prefix cache: how full it is, and its named prefixes.

import { byId, fromTemplate, keyedList, partsOf, write } from "../dom.js";
import { counted, dotted, size, whole } from "../format.js";
import { json } from "../server.js";

const parts = partsOf(byId("cache"));
const showPrefixes = keyedList(parts.prefixes, ({ name }) => name, prefixView);

function prefixView({ name }) {
  const [node, row] = fromTemplate("prefix");
  const change = async (method, path) => {
    await json(`${path}?${new URLSearchParams({ name })}`, { method });
    await showListing();
  };
  write(row.name, name);
  row.remove.ariaLabel = `Remove ${name}`;
  row.remove.onclick = () =>
    confirm(`Remove “${name}” and its blocks?`) && change("DELETE", "cache");
  const update = ({ model, tokens, stored_tokens, bytes, pinned }) => {
    const verb = pinned ? "Unpin" : "Pin";
    const lost = stored_tokens < tokens && `only ${whole(stored_tokens)} still stored`;
    write(
      row.facts,
      dotted(pinned && "Pinned", counted(tokens, "token"), lost, size(bytes), model),
    );
    write(row.pin, verb);
    row.pin.ariaLabel = `${verb} ${name}`;
    row.pin.onclick = () => change("POST", `cache/${verb.toLowerCase()}`);
  };
  return { node, update };
}

function showOnly(text) {
  write(parts.usage, text);
  parts.bar.hidden = parts.none.hidden = true;
  showPrefixes([]);
}

async function showListing() {
  const { blocks, bytes, max_bytes, prefixes } = await json("cache");
  write(
    parts.usage,
    `${size(bytes)} of ${size(max_bytes)} on disk, in ${counted(blocks, "block")}`,
  );
  parts.bar.hidden = false;
  parts.bar.value = bytes / max_bytes || 0;
  parts.none.hidden = prefixes.length > 0;
  showPrefixes(prefixes);
}

/** `worker` is the cache service, if there is one. */
export async function showCache(worker) {
  if (!worker) showOnly("This server keeps no prefixes on disk.");
  else if (worker.state !== "ready") showOnly(`The cache service is ${worker.state}.`);
  else await showListing().catch(({ message }) => showOnly(message));
}
