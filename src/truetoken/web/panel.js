// What the three modes share: running and stopping, errors, examples and the code button.

import { showCode } from "./code-dialog.js";
import { announce, element } from "./dom.js";
import { checkSettings } from "./settings.js";

/**
 * `request()` gives the { route, body } that the form describes, and `run(request, signal)` sends
 * it and shows the result. An example is a `title` and the `values` of the form's fields.
 */
export function setUpPanel(panel, { request, run, examples, sendsOnEnter = false }) {
  const form = panel.querySelector("form");
  const [button, error] = [form.elements.run, form.querySelector(".error")];
  const idleLabel = button.textContent;
  let running = null;

  async function start() {
    if (running || !form.reportValidity() || !checkSettings()) return;
    running = new AbortController();
    error.textContent = "";
    button.textContent = "Stop";
    announce("Working");
    try {
      await run(request(), running.signal);
    } catch (failure) {
      if (!running.signal.aborted) error.textContent = failure.message;
    } finally {
      running = null;
      button.textContent = idleLabel;
    }
  }

  // One button runs and stops, so that focus is never left on something that has gone.
  button.addEventListener("click", (event) => {
    event.preventDefault();
    if (running) running.abort();
    else start();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea")) return;
    if (event.ctrlKey || event.metaKey || (sendsOnEnter && !event.shiftKey)) {
      event.preventDefault();
      start();
    }
  });
  form.elements.code.addEventListener("click", () => checkSettings() && showCode(request()));

  for (const example of examples) {
    panel.querySelector(".examples").append(exampleButton(example, form, start));
  }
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
