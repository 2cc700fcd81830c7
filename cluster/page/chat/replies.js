// Getting replies from the server. They go on while another conversation or view is shown.

import { chunks } from "../server.js";
import { settings } from "./settings.js";
import { onChange, save, tellThisTab } from "./store.js";

const SAVE_MILLISECONDS = 500;

/** Those under way in this tab, by conversation: `{ reply, progress, stopper }`. */
export const running = new Map();

export const emptyReply = () => ({ role: "assistant", text: "", thought: "" });
export const stop = (conversation) => running.get(conversation)?.stopper.abort();

function forTheApi({ role, text, images, thought }) {
  if (role === "assistant") {
    // With its thought, the prompt matches what the server has cached.
    return text ? [{ role, content: text, reasoning_content: thought || null }] : [];
  }
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return [{ role, content: images.length ? parts : text }];
}

function bodyFor(history) {
  const { system, ...sampling } = settings();
  const messages = history.flatMap(forTheApi);
  if (system) messages.unshift({ role: "system", content: system });
  return { ...sampling, messages, stream: true, return_progress: true, timings_per_token: true };
}

/** Fills `reply`, a stored message that follows `history`. */
export async function generate(reply, history) {
  const { conversation } = reply;
  const run = { reply, progress: null, stopper: new AbortController() };
  const { signal } = run.stopper;
  const tell = () => tellThisTab({ conversation, messages: [reply] });
  let unsaved = false;
  const saving = setInterval(() => {
    if (unsaved) save(reply);
    unsaved = false;
  }, SAVE_MILLISECONDS);
  running.set(conversation, run);
  tell();
  try {
    for await (const chunk of chunks("v1/chat/completions", bodyFor(history), signal)) {
      const [{ delta, finish_reason }] = chunk.choices;
      reply.text += delta.content ?? "";
      reply.thought += delta.reasoning_content ?? "";
      reply.finish = finish_reason;
      reply.timings = chunk.timings ?? reply.timings;
      run.progress = chunk.prompt_progress ?? run.progress;
      unsaved ||= Boolean(chunk.timings);
      tell();
    }
  } catch (error) {
    reply.finish = signal.aborted ? "stopped" : "error";
    if (!signal.aborted) reply.error = error.message;
  }
  clearInterval(saving);
  running.delete(conversation);
  tell();
  await save(reply);
}

onChange(({ conversation, removed }) => removed && stop(conversation));
