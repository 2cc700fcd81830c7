// Tokens per second over the last moments, and where the time went.

import { byId, keyedList, partsOf, textList, write } from "../dom.js";
import { percent, rate, whole } from "../format.js";
import { limitsOf } from "./limits.js";
import { sum } from "./metrics.js";

const WINDOW_SECONDS = 10;
const POINTS = 60; // as wide as the lines' boxes, which are 20 high
const COUNTERS = { decode: "generation_tokens_total", prefill: "prefill_tokens_total" };

const parts = partsOf(byId("speed"));
const showLegend = textList(parts.legend);
const showBands = keyedList(
  parts.bands,
  ({ name }) => name,
  () => {
    const node = document.createElement("div");
    return { node, update: ({ share }) => node.style.setProperty("flex-grow", share) };
  },
);
let scrapes = []; // of the window, oldest first
let history = [];

function drawLine(line, values) {
  const top = Math.max(...values) || 1;
  const point = (value, at) => `${POINTS - values.length + at},${19 - (18 * value) / top}`;
  line.setAttribute("points", values.map(point).join(" "));
}

function showRates(gained, seconds) {
  const rates = {};
  history = [...history, rates].slice(-POINTS);
  for (const [name, counter] of Object.entries(COUNTERS)) {
    rates[name] = sum(gained(counter)) / seconds;
    write(parts[name], rate(rates[name]));
    drawLine(
      parts[`${name}Line`],
      history.map((past) => past[name]),
    );
  }
}

function showLoad(scrape) {
  const total = (name) => sum(scrape.values(name));
  const queried = total("prefix_cache_queries_total");
  write(parts.running, whole(total("num_requests_running")));
  write(parts.waiting, `${whole(total("num_requests_waiting"))} waiting`);
  write(parts.pool, percent(Math.max(0, ...scrape.values("kv_cache_usage_perc"))));
  const hits = queried && percent(total("prefix_cache_hits_total") / queried);
  write(parts.hits, hits && `${hits} of prompt tokens were cached`);
}

export function showSpeed(scrape) {
  scrapes = [...scrapes, scrape].filter(({ at }) => scrape.at - at <= WINDOW_SECONDS + 1);
  const [oldest] = scrapes;
  const seconds = scrape.at - oldest.at;
  const gained = (name) => scrape.gains(name, oldest);
  if (seconds) showRates(gained, seconds);
  else history = []; // nobody has looked for a while
  showLoad(scrape);

  const lately = limitsOf(gained, seconds);
  const limits = lately ?? limitsOf((name) => scrape.values(name));
  const bands = limits?.bands ?? [];
  write(
    parts.period,
    limits && (lately ? `in the last ${whole(seconds)} s` : "in all work so far"),
  );
  showBands(bands);
  showLegend(bands.map(({ name, share }) => `${name} ${percent(share)}`));
  write(parts.verdict, limits?.verdict ?? "Nothing has been computed yet.");
}
