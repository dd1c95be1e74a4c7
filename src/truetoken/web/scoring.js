// The scoring mode: continuations of one context, ranked by their probability.

import { fetchJson } from "./api.js";
import { announce, element } from "./dom.js";
import { SCORING, TASK_SCORING } from "./examples.js";
import { counted, facts, usageFacts } from "./facts.js";
import { setUpPanel } from "./panel.js";
import { bar, decimal, percent } from "./scale.js";
import { isOn, numAlternatives } from "./settings.js";
import { TokenText } from "./token-text.js";
import { appendTokens, fromEntries } from "./tokens.js";

export function setUpScoring(panel, model) {
  const output = panel.querySelector(".output");
  const { context, continuations } = panel.querySelector("form").elements;
  const examples = model.is_encoder_decoder ? TASK_SCORING : SCORING;
  context.placeholder = "The text that comes first";
  continuations.placeholder = "What might follow";

  function request() {
    const source = isOn("as_chat")
      ? { messages: [{ role: "user", content: context.value }] }
      : { context: context.value };
    const needsSpace = isOn("space") && /\S$/.test(context.value);
    const lines = continuations.value.split("\n").filter((line) => line.trim());
    const body = {
      model: model.name,
      ...source,
      continuations: lines.map((line) => (needsSpace && /^\S/.test(line) ? ` ${line}` : line)),
      top_logprobs: numAlternatives(),
    };
    return { route: "v1/loglikelihood", body };
  }

  async function run({ route, body }, signal) {
    output.replaceChildren();
    const { data, usage } = await fetchJson(route, body, signal);
    const ranked = data.toSorted((a, b) => b.logprob - a.logprob);
    const note = "Shares are among these continuations only";
    output.replaceChildren(tableOf(ranked), facts([note, ...usageFacts(usage)]));
    announce(`Scored. The likeliest is: ${body.continuations[ranked[0].index]}`);
  }

  setUpPanel(panel, { request, run, examples });
}

function tableOf(ranked) {
  // Relative to the best, since the probability of a long text underflows.
  const best = ranked[0].logprob;
  const total = best + Math.log(ranked.reduce((sum, s) => sum + Math.exp(s.logprob - best), 0));
  const titles = ["Continuation", "Share", "Logprob"];
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  const rows = ranked.map((score) => rowOf(score, score.logprob - total));
  return element(
    "table",
    { class: "scores" },
    element("thead", {}, head),
    element("tbody", {}, ...rows),
  );
}

function rowOf({ tokens, logprob, is_greedy: isGreedy }, logShare) {
  const text = new TokenText("Tokens of the continuation");
  text.show(appendTokens([], fromEntries(tokens)));
  const details = [counted(tokens.length, "token"), ...(isGreedy ? ["the greedy choice"] : [])];
  return element(
    "tr",
    {},
    element("td", {}, text.node, facts(details)),
    element("td", {}, element("span", { class: "chance" }, bar(logShare), percent(logShare))),
    element("td", {}, decimal(logprob)),
  );
}
