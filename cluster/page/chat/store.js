// Conversations, in IndexedDB, where images fit.
//
// A conversation is a tree of messages. An edit, a retry or another tab adds a branch, and only
// the tab that began a reply writes to it. So nothing is ever overwritten. Ids rise with time.

import { ownName } from "../storage.js";

const NAME = ownName("conversations");
const TITLE_CHARACTERS = 80;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const opening = indexedDB.open(NAME, 1);
opening.onupgradeneeded = () => {
  const numbered = { keyPath: "id", autoIncrement: true };
  opening.result.createObjectStore("conversations", numbered);
  opening.result.createObjectStore("messages", numbered).createIndex("of", "conversation");
};
const database = resultOf(opening);

/** Resolves once all that `work` wrote is stored. */
async function transact(mode, work) {
  const names = ["conversations", "messages"];
  const transaction = (await database).transaction(names, mode);
  const stored = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => {
      const why = transaction.error?.message || transaction.error?.name;
      reject(new Error(`This browser could not store the conversation: ${why}`));
    };
  });
  const working = work(...names.map((name) => transaction.objectStore(name)));
  const [result] = await Promise.all([working, stored]);
  return result;
}

const listeners = [];
const otherTabs = new BroadcastChannel(NAME);
otherTabs.onmessage = ({ data }) => tellThisTab(data);

/**
 * A change, from any tab, names a `conversation`. It brings `messages`, or says that it is `removed`.
 * With `listed`, the list of conversations has changed too.
 */
export const onChange = (listener) => listeners.push(listener);

export function tellThisTab(change) {
  for (const listener of listeners) listener(change);
}

function tellAllTabs(change) {
  otherTabs.postMessage(change);
  tellThisTab(change);
}

export async function allConversations() {
  const all = await transact("readonly", (conversations) => resultOf(conversations.getAll()));
  return all.sort((a, b) => b.updated - a.updated);
}

export const messagesOf = (conversation) =>
  transact("readonly", (_, messages) => resultOf(messages.index("of").getAll(conversation)));

/** Adds a chain of messages below `parent`. With no `conversation`, they begin one. */
export async function append(conversation, parent, chain) {
  const change = await transact("readwrite", async (conversations, messages) => {
    const record = conversation
      ? await resultOf(conversations.get(conversation))
      : { title: chain[0].text.trim().slice(0, TITLE_CHARACTERS) || "An image" };
    if (!record) throw new Error("This conversation has been deleted.");
    const id = await resultOf(conversations.put({ ...record, updated: Date.now() }));
    const added = [];
    for (const fields of chain) {
      const message = { ...fields, conversation: id, parent: added.at(-1)?.id ?? parent };
      added.push({ ...message, id: await resultOf(messages.add(message)) });
    }
    return { conversation: id, messages: added, listed: true };
  });
  tellAllTabs(change);
  return change.messages;
}

/** Does nothing if it has been deleted meanwhile. */
export async function save(message) {
  await transact("readwrite", async (_, messages) => {
    if (await resultOf(messages.count(message.id))) messages.put(message);
  });
  tellAllTabs({ conversation: message.conversation, messages: [message] });
}

export async function remove(conversation) {
  await transact("readwrite", async (conversations, messages) => {
    conversations.delete(conversation);
    const ids = await resultOf(messages.index("of").getAllKeys(conversation));
    for (const id of ids) messages.delete(id);
  });
  tellAllTabs({ conversation, removed: true, listed: true });
}
