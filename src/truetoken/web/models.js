// The server's models, and the choice among them. It follows a server that restarts with others.

import { fetchJson } from "./api.js";
import { element } from "./dom.js";
import { keep } from "./store.js";

const heading = document.getElementById("model");
const picker = heading.querySelector("select");
const secondPicker = document.getElementById("settings").elements.compare;
const listeners = [];
const loading = new Set();
const failures = new Map(); // why a model did not load, by its name
let models = [];
let names = keep("models", () => names) ?? { first: "", second: "" };

export const modelNamed = (name) => models.find((model) => model.name === name);

export const currentModel = () => modelNamed(names.first) ?? models[0];
export const numModels = () => models.length;

/** The current model, and the one that it is compared with, if any. */
export const comparedModels = () =>
  [...new Set([currentModel(), modelNamed(names.second)])].filter(Boolean);

/** Calls `listener(model)` now, and whenever the models or the choice change. */
export function followModel(listener) {
  listeners.push(listener);
  listener(currentModel());
}

export async function refreshModels(signal) {
  const { data } = await fetchJson("v1/playground", undefined, signal);
  if (!data.length) throw new Error("This server has no model that generates text.");
  if (JSON.stringify(data) === JSON.stringify(models)) return;
  models = data;
  show();
}

function show() {
  const [model, second] = comparedModels();
  const optionOf = ({ name }) => element("option", { value: name }, name);
  picker.replaceChildren(...models.map(optionOf));
  picker.value = model.name;
  picker.hidden = models.length < 2;
  const others = models.filter((other) => other !== model).map(optionOf);
  secondPicker.replaceChildren(element("option", { value: "" }, "No other model"), ...others);
  secondPicker.value = second?.name ?? "";
  const [name, context] = heading.querySelectorAll("strong, span");
  name.textContent = picker.hidden ? model.name : "";
  context.textContent = stateOf(model);
  for (const listener of listeners) listener(model);
}

function stateOf({ name, context_len }) {
  if (loading.has(name)) return "Loading…";
  if (failures.has(name)) return failures.get(name);
  return context_len ? `${context_len.toLocaleString("en")}-token context` : "";
}

/** Has a server that loads on demand do so now, so that the first reply need not wait. */
async function load(model) {
  if (!model || model.is_loaded || loading.has(model.name)) return;
  loading.add(model.name);
  failures.delete(model.name);
  show();
  try {
    await fetchJson("tokenize", { model: model.name, prompt: "" });
    await refreshModels();
  } catch (failure) {
    failures.set(model.name, failure.message);
  } finally {
    loading.delete(model.name);
    show();
  }
}

for (const select of [picker, secondPicker]) {
  select.addEventListener("change", () => {
    names = { first: picker.value, second: secondPicker.value };
    show();
    load(modelNamed(select.value));
  });
}
