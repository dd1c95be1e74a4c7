// The settings form, read as request fields. An empty field is left to the server.

import { TOOL } from "./examples.js";
import { followModel, numModels } from "./models.js";
import { keepFields } from "./store.js";

const NUMBERS = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"];
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };
const form = document.getElementById("settings");
const fields = form.elements;
const unavailable = new Set(); // fields that the model has no use for
let shownMode = null;
let nextSeed = null;

export function setUpSettings() {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.closest("details").open = matchMedia("(min-width: 56rem)").matches;
  keepFields("settings", form);
  for (const slider of form.querySelectorAll(".slider")) linkSlider(slider);
  fields.as_chat.addEventListener("change", () => showSettingsFor(shownMode));
  fields.example_tool.addEventListener("click", () => {
    fields.tools.value = JSON.stringify([TOOL]);
    showSettingsFor(shownMode);
  });
  fields.tools.addEventListener("input", () => showSettingsFor(shownMode));
  followModel(suit);
  drawNextSeed();
}

function suit(model) {
  const most = model.max_logprobs;
  fields.alternatives.max = most ?? "";
  if (most !== null && fields.alternatives.valueAsNumber > most) fields.alternatives.value = most;
  unavailable.clear();
  if (!model.has_chat_template) unavailable.add(fields.as_chat);
  if (model.is_encoder_decoder) unavailable.add(fields.space);
  if (numModels() < 2) unavailable.add(fields.compare);
  showSettingsFor(shownMode);
}

export function showSettingsFor(mode) {
  shownMode = mode;
  for (const row of form.querySelectorAll("[data-modes]")) {
    const isUseless = [...unavailable].some((field) => row.contains(field));
    row.hidden = isUseless || !row.dataset.modes.split(" ").includes(mode);
  }
  fields.space.disabled = isOn("as_chat");
  const hasTools = Boolean(fields.tools.value.trim());
  fields.example_tool.hidden = hasTools;
  fields.require_call.parentElement.hidden = !hasTools;
  fields.tools.setCustomValidity(hasTools && !tools() ? "Write a JSON list of tools." : "");
}

/** The page draws the seed itself, so that it can show it and put it in copied code. */
export function drawNextSeed() {
  nextSeed = Math.floor(Math.random() * 1e9);
}

/** Points at the first bad setting of this mode, if there is one. */
export function checkSettings() {
  const bad = [...fields].find(
    (field) => !field.closest("[data-modes]").hidden && !field.validity.valid,
  );
  if (!bad) return true;
  form.closest("details").open = true;
  return bad.reportValidity();
}

export const isSeedRandom = () => fields.seed.value === "" || fields.seed.valueAsNumber === -1;

/** Each mode has its own limit and stop strings: a completion's would cut a chat's replies. */
export function sampling(mode) {
  const numbers = [["max_tokens", fields[`${mode}_max_tokens`]]]
    .concat(NUMBERS.map((name) => [name, fields[name]]))
    .filter(([, field]) => field.value !== "");
  const options = Object.fromEntries(numbers.map(([name, field]) => [name, field.valueAsNumber]));
  if (isSeedRandom()) options.seed = nextSeed;
  const lines = fields[`${mode}_stop`].value.split("\n").filter(Boolean);
  const stop = lines.map((line) => line.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]));
  return stop.length ? { ...options, stop } : options;
}

export const numAlternatives = () => fields.alternatives.valueAsNumber;
export const systemMessage = () => fields.system.value;
export const isOn = (name) => fields[name].checked && !unavailable.has(fields[name]);

export function toolFields({ mayRequire }) {
  if (!tools()?.length) return {};
  const oneCall = { tool_choice: "required", parallel_tool_calls: false };
  return { tools: tools(), ...(mayRequire && isOn("require_call") ? oneCall : {}) };
}

function tools() {
  try {
    const list = JSON.parse(fields.tools.value);
    return Array.isArray(list) ? list : null;
  } catch {
    return null;
  }
}

function linkSlider(row) {
  const [number, range] = row.querySelectorAll("input");
  range.value = number.value;
  number.addEventListener("input", () => (range.value = number.value));
  range.addEventListener("input", () => (number.value = range.value));
}
