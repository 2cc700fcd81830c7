// The system prompt and the sampling settings. Each is stored by itself as it is typed.

import { byId } from "../dom.js";
import { ownName } from "../storage.js";

const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("[name]")];

const nameOf = (field) => ownName(`settings/${field.name}`);
const stored = (field) => localStorage.getItem(nameOf(field)) ?? "";

/** Those that are set, under the API's names, and `system`. */
export function settings() {
  const read = { textarea: String, number: Number, "select-one": JSON.parse };
  return Object.fromEntries(
    fields.filter(stored).map((field) => [field.name, read[field.type](stored(field))]),
  );
}

byId("open-settings").addEventListener("click", () => {
  for (const field of fields) field.value = stored(field);
  dialog.showModal();
});

dialog.addEventListener("input", ({ target }) => {
  if (target.checkValidity()) localStorage.setItem(nameOf(target), target.value);
});
