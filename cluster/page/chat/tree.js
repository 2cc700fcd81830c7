// A conversation's messages, and the one line through them that is shown.

export class Tree {
  #messages = new Map();
  #chosen = null;

  add(messages) {
    for (const message of messages) this.#messages.set(message.id, message);
  }

  /** As read from the store, so those that are known are newer. */
  fill(messages) {
    this.add(messages.filter(({ id }) => !this.#messages.has(id)));
  }

  choose(id) {
    this.#chosen = id;
  }

  /** From the first message down to `id`. */
  upTo(id) {
    const line = [];
    for (let at = this.#messages.get(id); at; at = this.#messages.get(at.parent)) line.push(at);
    return line.reverse();
  }

  /** Through the chosen message to its newest descendant. Each comes with the ids of its versions. */
  line() {
    const all = [...this.#messages.values()].sort((a, b) => a.id - b.id);
    const below = new Set([this.#chosen]);
    for (const { id, parent } of all) if (below.has(parent)) below.add(id);
    this.#chosen = [...below].at(-1); // so that another tab's branch does not take the view
    const children = Map.groupBy(all, ({ parent }) => parent);
    return this.upTo(this.#chosen).map((message) => ({
      message,
      versions: children.get(message.parent).map(({ id }) => id),
    }));
  }
}
