// The chat view: one conversation, and what can be done to it.

import { byId, keyedList, partsOf } from "../dom.js";
import { ownName } from "../storage.js";
import { Composer } from "./composer.js";
import { follower } from "./follow.js";
import { showList } from "./list.js";
import { messageView } from "./message.js";
import { emptyReply, generate, running, stop } from "./replies.js";
import { append, messagesOf, onChange } from "./store.js";
import { throttled } from "./throttle.js";
import { Tree } from "./tree.js";

const DRAFT = ownName("draft");

const view = byId("chat");
const parts = partsOf(view);
const drawSoon = throttled(draw);
const follow = follower(parts.scroller);
let conversation = null; // its id, once it has a message
let tree = new Tree();

const composer = new Composer((content) => ask(tree.line().at(-1)?.message.id ?? null, content));
const actions = {
  edit: (question, content) => ask(question.parent, content),
  retry: (reply) => ask(reply.parent),
  choose(id, button) {
    tree.choose(id);
    draw();
    parts.messages.querySelector(`[data-id="${id}"] [data-part="${button}"]`).focus();
  },
};
const showMessages = keyedList(
  parts.messages,
  ({ message }) => message.id,
  (entry) => messageView(entry, actions),
);

/** Begins a reply below the message `parent`, after a new question if there is `content`. */
async function ask(parent, content) {
  if (running.has(conversation)) throw new Error("Stop the current reply first.");
  const questions = content ? [{ role: "user", ...content }] : [];
  const asked = tree;
  const added = await append(conversation, parent, [...questions, emptyReply()]);
  const reply = added.at(-1);
  asked.add(added);
  asked.choose(reply.id);
  parts.spoken.textContent = "";
  generate(reply, asked.upTo(reply.parent)).finally(() => {
    parts.spoken.textContent = reply.error ?? "The reply has ended.";
  });
  if (asked !== tree) return; // another has been opened meanwhile
  conversation = reply.conversation;
  location.replace(`#/chat/${conversation}`);
  draw(true);
  focus();
}

function draw(toEnd = false) {
  showMessages(tree.line());
  parts.empty.hidden = Boolean(conversation);
  composer.parts.send.hidden = running.has(conversation);
  composer.parts.stop.hidden = !running.has(conversation);
  follow(toEnd);
}

/** On a phone that would put the keyboard over the reply. */
function focus() {
  if (!matchMedia("(pointer: coarse)").matches) composer.parts.text.focus();
}

export async function showChat(id) {
  if (id !== conversation) {
    conversation = id;
    const opened = new Tree();
    tree = opened;
    const stored = id ? await messagesOf(id) : [];
    if (opened !== tree) return;
    if (id && !stored.length) return location.replace("#/");
    tree.fill(stored);
    tree.choose(running.get(id)?.reply.id ?? null);
  }
  composer.fit();
  draw(true);
  focus();
  await showList(id);
}

onChange((change) => {
  if (change.conversation !== conversation) return;
  if (change.removed) return view.hidden ? showChat(null) : location.replace("#/");
  tree.add(change.messages);
  drawSoon();
});

parts.bottom.append(composer.node);
composer.set({ text: sessionStorage.getItem(DRAFT) ?? "", images: [] });
composer.parts.text.addEventListener("input", ({ target }) => {
  sessionStorage.setItem(DRAFT, target.value);
});
composer.parts.stop.addEventListener("click", () => {
  stop(conversation);
  focus();
});
view.addEventListener("keydown", (event) => {
  const closesSomething = event.isComposing || byId("list").matches(":popover-open");
  if (event.key === "Escape" && !closesSomething) stop(conversation);
});
view.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
view.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  composer.attach(event.dataTransfer.files);
});
