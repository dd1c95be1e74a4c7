// Starts the page: asks what the server runs, and sets up the modes.

import { setUpChat } from "./chat.js";
import { setUpCompletion } from "./completion.js";
import { setUpMeasure } from "./measure.js";
import { currentModel, refreshModels } from "./models.js";
import { drawLegend } from "./scale.js";
import { setUpScoring } from "./scoring.js";
import { setUpSettings, showSettingsFor } from "./settings.js";
import { setUpTabs } from "./tabs.js";

const byId = (id) => document.getElementById(id);
const offline = byId("offline");

function start() {
  drawLegend(byId("legend"));
  setUpSettings();
  setUpChat(byId("chat"));
  setUpCompletion(byId("completion"));
  setUpMeasure(byId("measure"));
  setUpScoring(byId("scoring"));
  const firstMode = currentModel().has_chat_template ? "chat" : "completion";
  setUpTabs(byId("tabs"), firstMode, showSettingsFor);
  byId("workspace").hidden = false;
  // Each run asks too, and reports a failure.
  addEventListener("focus", () => refreshModels().catch(() => {}));
}

function connect() {
  offline.hidden = true;
  refreshModels().then(start, (failure) => {
    offline.hidden = false;
    offline.querySelector("p").textContent = failure.message;
  });
}

offline.querySelector("button").addEventListener("click", connect);
connect();
