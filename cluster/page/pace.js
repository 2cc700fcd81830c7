// How fast some work advances, and so how long the rest will take.

import { duration } from "./format.js";

const SETTLED_SECONDS = 3;

export class Pace {
  #first = null;
  #latest = null;

  /** Such as "4 min left", or nothing while it is too early to say. */
  left(done, total) {
    const now = { done, at: performance.now() / 1000 };
    if (!this.#first?.done || done < this.#latest.done) this.#first = now;
    if (done !== this.#latest?.done) this.#latest = now; // it advances in leaps
    const seconds = this.#latest.at - this.#first.at;
    const gained = done - this.#first.done;
    if (seconds < SETTLED_SECONDS || !gained) return "";
    return `${duration(((total - done) * seconds) / gained)} left`;
  }
}
