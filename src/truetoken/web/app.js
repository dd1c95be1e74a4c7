// Starts the page: asks what the server runs, and sets up the modes to suit it.

import { fetchJson } from "./api.js";
import { setUpChat } from "./chat.js";
import { setUpCompletion } from "./completion.js";
import { element } from "./dom.js";
import { drawLegend } from "./scale.js";
import { setUpScoring } from "./scoring.js";
import { setUpSettings, showSettingsFor } from "./settings.js";
import { setUpTabs } from "./tabs.js";

const byId = (id) => document.getElementById(id);
const offline = byId("offline");

function start(model) {
  const context = `${model.context_len.toLocaleString("en")}-token context`;
  byId("model").append(element("strong", {}, model.name), element("span", {}, context));
  drawLegend(byId("legend"));
  setUpSettings(model);
  setUpChat(byId("chat"), model);
  setUpCompletion(byId("completion"), model);
  setUpScoring(byId("scoring"), model);
  setUpTabs(byId("tabs"), model.has_chat_template ? "chat" : "completion", showSettingsFor);
  byId("workspace").hidden = false;
}

function connect() {
  offline.hidden = true;
  fetchJson("v1/playground").then(start, (failure) => {
    offline.hidden = false;
    offline.querySelector("p").textContent = failure.message;
  });
}

offline.querySelector("button").addEventListener("click", connect);
connect();
