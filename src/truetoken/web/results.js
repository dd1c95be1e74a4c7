// The results of a mode that can compare models: one for each model, under its name.
// It says which model failed, and when the form no longer describes what is on show.
//
// result: { request, reply?, failure? }

import { element } from "./dom.js";
import { comparedModels, followModel } from "./models.js";
import { adviceOn, setUpPanel } from "./panel.js";
import { isSeedRandom } from "./settings.js";
import { keep } from "./store.js";

const STALE = "Out of date: the text, a model or a setting has changed. Run it again.";

/**
 * `mode.requestFor(model)` gives the request that the form describes. `mode.send(results, signal,
 * show)` sets each result's `reply`, and returns a promise for each; a mode that streams passes
 * its nodes to `show` at once. `mode.draw(results)` gives the nodes of finished results.
 * The rest of `mode` is as for `setUpPanel`.
 */
export function setUpResults(panel, mode) {
  const output = panel.querySelector(".output");
  const stale = element("p", { class: "notice stale-notice" }, STALE);
  const failures = element("p", { class: "failures", role: "alert" });
  const requests = () => comparedModels().map(mode.requestFor);
  let results = keep(panel.id, () => results) ?? [];

  function show(next, nodes = next.length ? mode.draw(next) : []) {
    results = next;
    output.replaceChildren(...(next.length ? [failures, stale, ...nodes] : []));
    failures.textContent = failuresOf(results);
    markIfStale();
  }

  function isCurrent() {
    return asText(results.map(({ request }) => request)) === asText(requests());
  }

  function markIfStale() {
    stale.hidden = isCurrent();
    output.classList.toggle("stale", !stale.hidden);
  }

  async function run(sent, signal) {
    const [before, fresh] = [results, sent.map((request) => ({ request }))];
    const noteFailure = (result) => (failure) => {
      if (!signal.aborted) result.failure = adviceOn(failure, mode);
      failures.textContent = failuresOf(results);
    };
    const jobs = mode.send(fresh, signal, (nodes) => show(fresh, nodes));
    await Promise.all(jobs.map((job, i) => job.catch(noteFailure(fresh[i]))));
    if (fresh.every(({ reply }) => !reply || reply.isEmpty)) {
      show(before);
      throw new Error(failuresOf(fresh));
    }
    if (results !== fresh) show(fresh);
    if (failures.textContent) failures.scrollIntoView({ block: "nearest" });
  }

  const shown = () => (isCurrent() ? results.map(({ request }) => request) : null);
  setUpPanel(panel, { ...mode, requests, shown, run });
  addEventListener("input", markIfStale);
  followModel(markIfStale);
  show(results);
}

/** A seed that the page drew differs on every run, and is no change of the user's. */
function asText(requests) {
  const comparable = ({ body }) => (isSeedRandom() ? { ...body, seed: undefined } : body);
  return JSON.stringify(requests.map(comparable));
}

function failuresOf(results) {
  const line = ({ request, failure }) =>
    results.length > 1 ? `${request.body.model} failed: ${failure}` : failure;
  return results.filter(({ failure }) => failure).map(line).join("\n");
}

/** `nodeOf(result, index)` for each result, side by side under the models' names. */
export function columns(results, nodeOf) {
  const column = (result, i) =>
    element(
      "div",
      {},
      element("h2", { class: "model-name" }, result.request.body.model),
      result.reply ? nodeOf(result, i) : element("p", { class: "hint" }, "No result."),
    );
  return element("div", { class: "columns" }, ...results.map(column));
}
