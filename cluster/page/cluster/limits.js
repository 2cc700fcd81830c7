// What limits tokens per second: the same four bands as in the Grafana dashboard.

import { percent, size } from "../format.js";
import { sum } from "./metrics.js";

/**
 * `gained(name)` gives what each worker's counter has gained in `seconds`.
 * Without `seconds`, idle time is left out. Returns null if there was no work.
 */
export function limitsOf(gained, seconds = 0) {
  const busiest = (name) => Math.max(0, ...gained(name));
  const busy = busiest("step_seconds_total");
  if (!busy) return null;
  const experts = busiest("expert_seconds_total");
  const transport = busiest("transport_seconds_total");
  const times = {
    Experts: experts,
    Transport: transport,
    "Attention and the rest": Math.max(0, busy - experts - transport),
    ...(seconds && { Idle: Math.max(0, seconds - busy) }),
  };
  const total = sum(Object.values(times));
  const bands = Object.entries(times).map(([name, time]) => ({ name, share: time / total }));
  const widest = bands.reduce((a, b) => (b.share > a.share ? b : a));
  return { bands, verdict: verdictOn(widest.name, (name) => sum(gained(name)), experts) };
}

function verdictOn(band, total, expertSeconds) {
  if (band === "Idle") return "The server is mostly idle. Send more requests at once.";
  if (band === "Transport") {
    return "The limit is moving activations to the experts. Use a faster link, or fewer hosts.";
  }
  if (band !== "Experts") {
    return total("num_preemptions_total")
      ? "The limit is attention, and a full KV pool has cost work. Raise --kv-tokens."
      : "The limit is attention and the other layers, as with long contexts or much prefill.";
  }
  const misses = total("expert_ram_misses_total");
  if (misses) {
    const share = percent(misses / (misses + total("expert_ram_hits_total")));
    return `The limit is the experts, and ${share} of those used came from the disk. More RAM would help.`;
  }
  const bandwidth = size(total("expert_read_bytes_total") / expertSeconds);
  return `The limit is the experts, which read weights at ${bandwidth}/s. If that is near the RAM's bandwidth, smaller weights or more streams at once would help.`;
}
