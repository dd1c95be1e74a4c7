// What the modes share: running and stopping, errors, examples and the code button.

import { showCode } from "./code-dialog.js";
import { announce, element } from "./dom.js";
import { followModel, refreshModels } from "./models.js";
import { checkSettings, drawNextSeed } from "./settings.js";
import { keepFields } from "./store.js";

const MASTHEAD_PX = 100; // a button above this line is wholly or partly covered

/**
 * `mode.requests()` gives the { mode, route, body } that the form describes, one for each model.
 * `mode.run(requests, signal)` sends them and shows the result. `mode.shown()` gives the requests
 * behind the result on the page, unless the form has changed. `mode.examples(model)` lists each
 * example's `title` and the `values` of the form's fields. `mode.ifTooLong` is advice.
 * `mode.whenReady()`, if there is one, waits for what the form is still reading.
 *
 * Returns the function that runs another job in place of the form's.
 */
export function setUpPanel(panel, mode) {
  const form = panel.querySelector("form");
  const [button, error] = [form.elements.run, form.querySelector(".error")];
  const examples = panel.querySelector(".examples");
  const idleLabel = button.textContent;
  let running = null;

  async function perform(job) {
    if (running || !checkSettings()) return;
    running = new AbortController();
    error.textContent = "";
    showState();
    announce("Working");
    try {
      await refreshModels(running.signal);
      await mode.whenReady?.();
      await job(running.signal);
    } catch (failure) {
      if (!running.signal.aborted) error.textContent = adviceOn(failure, mode);
    } finally {
      running = null;
      drawNextSeed();
      showState();
    }
  }

  function start() {
    if (!running && form.reportValidity()) perform((signal) => mode.run(mode.requests(), signal));
  }

  /** An example would overwrite whatever is typed. */
  function showState() {
    button.textContent = running ? "Stop" : idleLabel;
    panel.classList.toggle("running", Boolean(running));
    const isTyped = [...form.querySelectorAll("textarea")].some((field) => field.value.trim());
    for (const example of examples.children) example.disabled = Boolean(running) || isTyped;
  }

  // One button runs and stops, so that focus is never left on something that has gone.
  button.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail > 1) return; // the rest of a double click
    if (running) running.abort();
    else start();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea")) return;
    if (event.ctrlKey || event.metaKey || (mode.sendsOnEnter && !event.shiftKey)) {
      event.preventDefault();
      start();
    }
  });
  form.addEventListener("input", showState);
  form.elements.code.addEventListener("click", () => {
    const shown = mode.shown();
    if (shown || checkSettings()) showCode(shown ?? mode.requests(), { isShown: Boolean(shown) });
  });
  new IntersectionObserver(
    (entries) => button.classList.toggle("out-of-view", !entries.at(-1).isIntersecting),
    { rootMargin: `-${MASTHEAD_PX}px 0px 0px` },
  ).observe(button.parentElement);

  keepFields(`${panel.id}-form`, form);
  followModel((model) => {
    examples.replaceChildren(...mode.examples(model).map((one) => exampleButton(one, form, start)));
    showState();
  });
  return perform;
}

/** The server's own advice names fields of the API, which the page does not have. */
export function adviceOn({ code, message }, { ifTooLong }) {
  if (code !== "context_length_exceeded") return message;
  return `This is more than the model’s context holds. ${ifTooLong}`;
}

function exampleButton({ title, values }, form, start) {
  const [preview] = Object.values(values);
  const parts = [element("strong", {}, title), element("span", {}, preview)];
  const button = element("button", { type: "button" }, ...parts);
  button.addEventListener("click", () => {
    for (const [name, value] of Object.entries(values)) form.elements[name].value = value;
    form.elements.run.focus();
    start();
  });
  return button;
}
