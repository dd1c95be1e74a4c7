// The scoring mode: continuations of one context, ranked by their probability.

import { fetchJson } from "./api.js";
import { announce, element } from "./dom.js";
import { SCORING, TASK_SCORING } from "./examples.js";
import { counted, facts, notices, usageFacts } from "./facts.js";
import { comparedModels } from "./models.js";
import { columns, setUpPanel } from "./panel.js";
import { bar, decimal, percent } from "./scale.js";
import { isOn, numAlternatives } from "./settings.js";
import { keep } from "./store.js";
import { TokenText } from "./token-text.js";
import { appendTokens, fromEntries } from "./tokens.js";

export function setUpScoring(panel) {
  const output = panel.querySelector(".output");
  const form = panel.querySelector("form");
  const { context, continuations } = form.elements;
  const stale = element("p", { class: "notice" }, "These scores are for the earlier text.");
  let result = keep("scoring", () => result); // the typed texts, the requests and their replies
  context.placeholder = "The text that comes first";
  continuations.placeholder = "What might follow";

  const typed = () => JSON.stringify([context.value, continuations.value]);
  const lines = () => continuations.value.split("\n").filter((line) => line.trim());

  /** A stray space is a token, and a repeated line would take two shares, so both are dropped. */
  function requestFor(model) {
    const startsText = isOn("as_chat") || model.is_encoder_decoder;
    const setsSpaces = !startsText && isOn("space");
    const text = setsSpaces ? context.value.replace(/(?<=\S) +$/, "") : context.value;
    const space = setsSpaces && /\S$/.test(text) ? " " : "";
    const clean = (line) => (setsSpaces || startsText ? space + line.trim() : line.trimEnd());
    const body = {
      model: model.name,
      ...(isOn("as_chat") ? { messages: [{ role: "user", content: text }] } : { context: text }),
      continuations: [...new Set(lines().map(clean))],
      top_logprobs: numAlternatives(),
    };
    return { route: "v1/loglikelihood", body };
  }

  async function run(requests, signal) {
    const asked = { typed: typed(), context: context.value, numLines: lines().length, requests };
    const sent = requests.map(({ route, body }) => fetchJson(route, body, signal));
    result = { ...asked, replies: await Promise.all(sent) };
    show();
    const [best] = ranked(result.replies[0].data);
    announce(`Scored. The likeliest is: ${requests[0].body.continuations[best.index]}`);
  }

  function show() {
    const nodes = result.replies.map((reply) => scoresOf(reply, result.numLines));
    const question = element("p", { class: "scored-context", dir: "auto" }, result.context);
    output.replaceChildren(stale, question, columns(result.requests, nodes));
    markIfStale();
  }

  function markIfStale() {
    stale.hidden = result?.typed === typed();
    output.classList.toggle("stale", !stale.hidden);
  }

  setUpPanel(panel, {
    requests: () => comparedModels().map(requestFor),
    shown: () => (result?.typed === typed() ? result.requests : null),
    run,
    examples: (model) => (model.is_encoder_decoder ? TASK_SCORING : SCORING),
    ifTooLong: "Shorten the context or the continuations.",
  });
  form.addEventListener("input", markIfStale);
  if (result) show();
}

const ranked = (scores) => scores.toSorted((a, b) => b.logprob - a.logprob);

function scoresOf({ data, usage, warnings = [] }, numLines) {
  const numRepeats = numLines - data.length;
  const notes = numRepeats ? [`Left out: ${counted(numRepeats, "repeated line")}.`] : [];
  const details = facts(["Shares are among these continuations only", ...usageFacts(usage)]);
  return element("div", {}, tableOf(ranked(data)), ...notices([...notes, ...warnings]), details);
}

function tableOf(scores) {
  // Relative to the best, since the probability of a long text underflows.
  const best = scores[0].logprob;
  const total = best + Math.log(scores.reduce((sum, s) => sum + Math.exp(s.logprob - best), 0));
  const titles = ["Continuation", "Share", "Logprob"];
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  const rows = scores.map((score) => rowOf(score, score.logprob - total));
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
