// Requests to the server. Paths are relative, so that the page works below any prefix.

import { askForKey, currentKey } from "./key.js";

const UNREACHABLE = "The server cannot be reached.";
const CUT_OFF = "The connection to the server was lost.";

/** Throws the server's own message. With `seconds`, it waits no longer than that. */
export async function request(path, { seconds, accept, ...options } = {}) {
  for (;;) {
    const key = currentKey();
    const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
    const signal = seconds ? AbortSignal.timeout(1000 * seconds) : options.signal;
    const response = await fetch(path, { ...options, headers, signal, cache: "no-store" }).catch(
      (cause) => Promise.reject(new Error(UNREACHABLE, { cause })),
    );
    if (response.ok || response.status === accept) return response;
    const { error } = await response.json().catch(() => ({})); // a proxy's errors are not JSON
    if (error?.code !== "invalid_api_key") {
      throw new Error(error?.message ?? `The server answered with status ${response.status}.`);
    }
    await askForKey(key);
  }
}

export const json = async (path, options) => (await request(path, options)).json();

/** The chunks of a streamed completion. Throws unless they reach their end. */
export async function* chunks(path, body, signal) {
  const response = await request(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
