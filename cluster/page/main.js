// Starts the page, and shows the view that its address names.

import { showChat } from "./chat/chat.js";
import { watchCluster } from "./cluster/cluster.js";
import { byId, partsOf, write } from "./dom.js";
import { watchHealth } from "./health.js";

const trouble = byId("trouble");

function showTrouble(text) {
  trouble.hidden = !text;
  write(partsOf(trouble).text, text);
}

function route() {
  const view = location.hash === "#/cluster" ? "cluster" : "chat";
  for (const name of ["chat", "cluster"]) {
    byId(name).hidden = name !== view;
    byId(`to-${name}`).ariaCurrent = name === view ? "page" : null;
  }
  if (view === "chat") {
    const id = Number(location.hash.match(/^#\/chat\/(\d+)$/)?.[1]) || null;
    byId("to-chat").href = id ? `#/chat/${id}` : "#/";
    showChat(id);
  }
}

addEventListener("error", (event) => showTrouble(event.error?.message));
addEventListener("unhandledrejection", (event) => showTrouble(event.reason?.message));
partsOf(trouble).dismiss.addEventListener("click", () => showTrouble(""));
addEventListener("hashchange", route);
route();
watchHealth();
watchCluster();
