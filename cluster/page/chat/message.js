// One message on the screen. `actions` has `choose`, `edit` and `retry`.

import { fromTemplate, textList, write } from "../dom.js";
import { counted, dotted, rate, whole } from "../format.js";
import { Pace } from "../pace.js";
import { Composer } from "./composer.js";
import { copyOnClick } from "./copy.js";
import { markdownIn } from "./markdown.js";
import { running } from "./replies.js";

const ENDINGS = { stopped: "Stopped.", length: "Cut off at the limit of tokens." };

export function messageView({ message }, actions) {
  const view = (message.role === "user" ? questionView : replyView)(message, actions);
  const [switcher, parts] = fromTemplate("versions");
  view.node.querySelector("footer").prepend(switcher);
  view.node.dataset.id = message.id;
  const update = ({ message, versions }) => {
    const place = versions.indexOf(message.id);
    switcher.hidden = versions.length === 1;
    write(parts.place, `${place + 1}/${versions.length}`);
    for (const [part, step] of Object.entries({ earlier: -1, later: 1 })) {
      parts[part].onclick = () =>
        actions.choose(versions.at((place + step) % versions.length), part);
    }
    view.update?.(message);
  };
  return { node: view.node, update };
}

function questionView(question, actions) {
  const [node, parts] = fromTemplate("question");
  write(parts.text, question.text);
  const image = (src) => Object.assign(new Image(), { src, alt: "Attachment" });
  parts.images.append(...question.images.map(image));
  copyOnClick(parts.copy, () => question.text);
  parts.edit.addEventListener("click", () => {
    const editor = new Composer((content) => actions.edit(question, content));
    const close = () => {
      editor.node.remove();
      parts.edit.focus();
    };
    editor.parts.cancel.hidden = false;
    editor.parts.cancel.addEventListener("click", close);
    editor.node.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      close();
    });
    editor.parts.text.ariaLabel = "Edited message";
    node.append(editor.node);
    editor.set(question);
    editor.parts.text.focus();
  });
  return { node };
}

function replyView(first, actions) {
  const [node, parts] = fromTemplate("reply");
  const showText = markdownIn(parts.text);
  const showThought = markdownIn(parts.thought);
  const showFigures = textList(parts.figures);
  const pace = new Pace();
  let reply = first;

  function showPrefill(progress) {
    if (!progress) return write(parts.prefillText, "Waiting for the model…");
    const { total, cache, processed } = progress;
    parts.prefillBar.value = processed / total;
    const text = `Prefill: ${whole(processed)} of ${counted(total, "token")}`;
    const left = pace.left(processed - cache, total - cache);
    write(parts.prefillText, dotted(text, cache && `${whole(cache)} cached`, left));
  }

  function update(latest) {
    reply = latest;
    const run = running.get(reply.conversation);
    const live = run?.reply.id === reply.id;
    node.ariaBusy = live;
    parts.prefill.hidden = !live || Boolean(reply.timings);
    if (!parts.prefill.hidden) showPrefill(run.progress);
    parts.fold.hidden = !reply.thought.trim();
    write(parts.foldTitle, live && !reply.text ? "Thinking…" : "Thoughts");
    if (parts.fold.open) showThought(reply.thought);
    showText(reply.text);
    write(parts.error, reply.error);
    write(parts.ending, !live && (reply.finish ? ENDINGS[reply.finish] : "Not finished."));
    parts.copy.hidden = live || !reply.text;
    parts.retry.hidden = Boolean(run);
    showFigures(reply.timings ? figuresOf(reply.timings) : []);
  }

  parts.fold.addEventListener("toggle", () => update(reply));
  parts.retry.addEventListener("click", async () => {
    parts.retry.disabled = true; // or a double click would begin two
    await actions.retry(reply).finally(() => {
      parts.retry.disabled = false;
    });
  });
  copyOnClick(parts.copy, () => reply.text);
  return { node, update };
}

function figuresOf({ cache_n, prompt_n, prompt_per_second, predicted_n, predicted_per_second }) {
  const at = (speed) => (speed ? ` at ${rate(speed)}/s` : "");
  return [
    `Cached ${counted(cache_n, "token")}`,
    `Prefill ${counted(prompt_n, "token")}${at(prompt_per_second)}`,
    `Decode ${counted(predicted_n, "token")}${at(predicted_per_second)}`,
  ];
}
