// The API key: asking for it, and keeping it for this tab or this device.

import { byId, partsOf } from "./dom.js";
import { ownName } from "./storage.js";

const NAME = ownName("key");
const dialog = byId("key");
const form = dialog.querySelector("form");

export const currentKey = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

/** Resolves when there may be a better key than the one that the server has `refused`. */
export async function askForKey(refused) {
  if (refused !== currentKey()) return;
  partsOf(dialog).refused.hidden = !refused;
  if (!dialog.open) dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

function forget() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(NAME);
}

form.addEventListener("submit", () => {
  const { key, remember } = form.elements;
  forget();
  (remember.checked ? localStorage : sessionStorage).setItem(NAME, key.value.trim());
  key.value = "";
});

byId("open-settings").addEventListener("click", () => {
  byId("forget-key").hidden = !currentKey();
});

byId("forget-key").addEventListener("click", () => {
  forget();
  location.reload();
});
