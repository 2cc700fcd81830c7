// The cluster view, which looks at the server only while it is shown.

import { byId } from "../dom.js";
import { poll } from "../poll.js";
import { json, request } from "../server.js";
import { showCache } from "./cache.js";
import { Scrape } from "./metrics.js";
import { showSpeed } from "./speed.js";
import { showWorkers } from "./workers.js";

const PATIENCE = { seconds: 10 };

export function watchCluster() {
  const view = byId("cluster");
  let cache; // its worker
  poll(view, 1, async () => {
    const answer = await json("cluster", PATIENCE).catch(() => null); // the header says why
    view.classList.toggle("stale", !answer);
    if (!answer) return;
    showWorkers(answer.workers);
    const previous = cache;
    cache = answer.workers.find(({ role }) => role === "cache") ?? null;
    if (previous === undefined || cache?.state !== previous?.state) showCache(cache);
  });
  // These two call the workers, and so take a little from the model.
  poll(view, 2, async () => {
    const text = await request("metrics", PATIENCE).then(
      (answer) => answer.text(),
      () => null,
    );
    if (text) showSpeed(new Scrape(text));
  });
  poll(view, 5, async () => cache !== undefined && showCache(cache));
}
