// The picture of the roles, with a card for each worker.

import { byId, fromTemplate, keyedList, partsOf, textList, write } from "../dom.js";
import { counted, dotted, percent, size } from "../format.js";

const parts = partsOf(byId("workers"));
const showNotices = textList(parts.notices);
const roles = ["router", "attention", "expert", "cache"].map((role) => ({
  role,
  show: keyedList(parts[role], ({ name }) => name, workerView),
}));

function placeOf({ host, numa_node, cpus }) {
  const node = numa_node === null ? cpus.length && "any NUMA node" : `NUMA node ${numa_node}`;
  return dotted(host, node);
}

function factsOf({ resident_bytes, cpus, isa, attention, experts, restarts }) {
  return dotted(
    resident_bytes && size(resident_bytes),
    cpus.length && counted(cpus.length, "core"),
    ...new Set([isa, ...attention.map(({ kernels }) => kernels)]),
    experts && counted(experts.length, "expert"),
    restarts && counted(restarts, "restart"),
  );
}

function workerView() {
  const [node, card] = fromTemplate("worker");
  const update = (worker) => {
    const { name, state, progress, error, last_exit, warnings } = worker;
    const loading = state === "loading";
    node.dataset.state = state;
    write(card.name, name);
    write(card.state, loading ? `loading ${percent(progress)}` : state);
    card.bar.hidden = !loading;
    card.bar.value = progress;
    write(card.place, placeOf(worker));
    write(card.facts, factsOf(worker));
    const log = [...new Set([error, last_exit, ...warnings.toReversed()])].filter(Boolean);
    card.fold.hidden = !log.length;
    card.last.classList.toggle("error", Boolean(error));
    write(card.last, log[0]?.split("\n")[0]);
    write(card.log, log.join("\n\n"));
  };
  return { node, update };
}

export function showWorkers(workers) {
  for (const { role, show } of roles) show(workers.filter((worker) => worker.role === role));
  showNotices([...new Set(workers.flatMap(({ notices }) => notices))]);
}
