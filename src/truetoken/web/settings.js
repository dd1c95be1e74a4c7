// The settings form, read as request fields. An empty field is left to the server.

const NUMBERS = [
  "max_tokens",
  "temperature",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "seed",
];
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };
const form = document.getElementById("settings");
const fields = form.elements;

export function setUpSettings(model) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.closest("details").open = matchMedia("(min-width: 56rem)").matches;
  for (const slider of form.querySelectorAll(".slider")) linkSlider(slider);
  if (model.max_logprobs !== null) {
    fields.alternatives.max = model.max_logprobs;
    fields.alternatives.value = Math.min(fields.alternatives.valueAsNumber, model.max_logprobs);
  }
  if (!model.has_chat_template) withdraw(fields.as_chat);
  if (model.is_encoder_decoder) [fields.echo, fields.space].forEach(withdraw);
  fields.as_chat.addEventListener("change", () => (fields.space.disabled = fields.as_chat.checked));
}

export function showSettingsFor(mode) {
  for (const row of form.querySelectorAll("[data-modes]")) {
    row.hidden = !row.dataset.modes.split(" ").includes(mode);
  }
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

export function sampling() {
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  const options = Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber]));
  const lines = fields.stop.value.split("\n").filter(Boolean);
  const stop = lines.map((line) => line.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]));
  return stop.length ? { ...options, stop } : options;
}

export const numAlternatives = () => fields.alternatives.valueAsNumber;
export const systemMessage = () => fields.system.value;
export const isOn = (name) => fields[name].checked && !fields[name].disabled;

function withdraw(checkbox) {
  checkbox.checked = false;
  checkbox.closest("[data-modes]").dataset.modes = "";
}

function linkSlider(row) {
  const [number, range] = row.querySelectorAll("input");
  range.value = number.value;
  number.addEventListener("input", () => (range.value = number.value));
  range.addEventListener("input", () => (number.value = range.value));
}
