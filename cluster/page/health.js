// The header: which model this is, and why it cannot answer, if so.

import { byId, partsOf, write } from "./dom.js";
import { dotted, percent } from "./format.js";
import { Pace } from "./pace.js";
import { poll } from "./poll.js";
import { json } from "./server.js";

const TROUBLES = { ready: "has a problem", failed: "has failed" };

const banner = byId("health");
const parts = partsOf(banner);
let pace = new Pace();
let lastStatus = null;

function show(text, progress) {
  banner.hidden = !text;
  write(parts.text, text);
  parts.bar.hidden = progress === undefined;
  parts.bar.value = progress ?? 0;
}

function showHealth({ status, degraded }) {
  const isLoading = ({ state }) => state === "starting" || state === "loading";
  const loading = degraded.filter(isLoading);
  const others = degraded.filter((worker) => !isLoading(worker));
  // The slowest decides when the server is ready.
  const progress = Math.min(...loading.map((worker) => worker.progress));
  const what = status === "degraded" ? loading.map(({ name }) => name).join(", ") : "the model";
  const troubles = others.map(({ name, state }) => `${name} ${TROUBLES[state] ?? `is ${state}`}`);
  if (loading.length) {
    const text = `Loading ${what}: ${percent(progress)}`;
    show(dotted(text, pace.left(progress, 1), ...troubles), progress);
  } else {
    pace = new Pace();
    show(dotted(...troubles));
  }
}

async function showModel() {
  const [model] = (await json("v1/models")).data;
  write(byId("model"), model.id);
  document.title = `${model.id} · moeray`;
  document.body.classList.toggle("sees", model.input_modalities.includes("image"));
}

export function watchHealth() {
  poll(document.body, 1, async () => {
    const options = { seconds: 10, accept: 503 };
    const health = await json("health?allow_loading=true", options).catch(() => ({}));
    if (health.degraded) showHealth(health);
    else show("The server cannot be reached. Trying again…");
    // It may have come back with another model. The load stays in view while this asks for the key.
    if (health.status && health.status !== lastStatus) {
      showModel().catch(() => {
        if (health.status === "ok") lastStatus = null; // try again, unless it is stopping
      });
    }
    lastStatus = health.status;
  });
}
