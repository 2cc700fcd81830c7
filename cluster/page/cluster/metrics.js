// The workers' values in /metrics, and what they have gained between two scrapes.

const SAMPLE = /^moeray_(\w+)\{(.*,worker=".*")\} (\S+)$/s;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export class Scrape {
  at = performance.now() / 1000;
  #metrics = new Map();

  constructor(text) {
    for (const line of text.split("\n")) {
      const [, name, worker, value] = line.match(SAMPLE) ?? [];
      if (name) this.#metrics.set(name, this.#of(name).set(worker, Number(value)));
    }
  }

  #of(name) {
    return this.#metrics.get(name) ?? new Map();
  }

  /** Each worker's. */
  values(name) {
    return [...this.#of(name).values()];
  }

  /** Of each worker that is in both. One whose counter fell has restarted, and began at 0. */
  gains(name, earlier) {
    const before = earlier.#of(name);
    return [...this.#of(name)]
      .filter(([worker]) => before.has(worker))
      .map(([worker, value]) => (value < before.get(worker) ? value : value - before.get(worker)));
  }
}
