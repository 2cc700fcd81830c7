// Buttons that copy text.

const TICK_MILLISECONDS = 1500;

/** `navigator.clipboard` is absent on plain HTTP beyond localhost, as on a phone in the LAN. */
function copyBySelecting(text) {
  const field = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  field.className = "unseen";
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  if (!copied) throw new Error("This browser refused to copy.");
}

export function copyOnClick(button, text) {
  const icon = button.querySelector("use");
  button.addEventListener("click", async () => {
    await (navigator.clipboard?.writeText(text()) ?? copyBySelecting(text()));
    button.focus();
    icon.setAttribute("href", "#tick");
    setTimeout(() => icon.setAttribute("href", "#sheets"), TICK_MILLISECONDS);
  });
}
