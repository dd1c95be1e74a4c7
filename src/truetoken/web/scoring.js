// The scoring mode: continuations of one context, ranked by their probability.

import { fetchJson } from "./api.js";
import { announce, element, table } from "./dom.js";
import { SCORING, TASK_SCORING } from "./examples.js";
import { counted, facts, notices, usageFacts } from "./facts.js";
import { columns, setUpResults } from "./results.js";
import { bar, decimal, percent } from "./scale.js";
import { isOn, numAlternatives } from "./settings.js";
import { TokenText } from "./token-text.js";
import { appendTokens, fromEntries } from "./tokens.js";

export function setUpScoring(panel) {
  const { context, continuations } = panel.querySelector("form").elements;
  context.placeholder = "The text that comes first";
  continuations.placeholder = "What might follow";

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
    const numRepeats = lines().length - body.continuations.length;
    return { mode: "scoring", route: "v1/loglikelihood", body, numRepeats };
  }

  setUpResults(panel, {
    requestFor,
    send: (results, signal) => results.map((result) => score(result, signal)),
    draw,
    examples: (model) => (model.is_encoder_decoder ? TASK_SCORING : SCORING),
    ifTooLong: "Shorten the context or the continuations.",
  });
}

async function score(result, signal) {
  const { route, body } = result.request;
  result.reply = await fetchJson(route, body, signal);
  const [best] = ranked(result.reply.data);
  announce(`The likeliest under ${body.model} is: ${body.continuations[best.index]}`);
}

function draw(results) {
  const { context, messages } = results[0].request.body;
  const text = context ?? messages[0].content;
  return [element("p", { class: "scored-context", dir: "auto" }, text), columns(results, scoresOf)];
}

const ranked = (scores) => scores.toSorted((a, b) => b.logprob - a.logprob);

function scoresOf({ request: { body, numRepeats }, reply: { data, usage, warnings = [] } }) {
  const notes = numRepeats ? [`Left out: ${counted(numRepeats, "repeated line")}.`] : [];
  const details = facts([
    "Shares are among these continuations only",
    ...(body.messages ? ["Context sent as a chat message"] : []),
    ...usageFacts(usage),
  ]);
  return element("div", {}, tableOf(ranked(data)), ...notices([...notes, ...warnings]), details);
}

function tableOf(scores) {
  // Relative to the best, since the probability of a long text underflows.
  const best = scores[0].logprob;
  const total = best + Math.log(scores.reduce((sum, s) => sum + Math.exp(s.logprob - best), 0));
  const rows = scores.map((one) => rowOf(one, one.logprob - total));
  return table("scores", ["Continuation", "Share", "Logprob"], rows);
}

function rowOf({ tokens, logprob, is_greedy: isGreedy }, logShare) {
  const text = new TokenText("Tokens of the continuation");
  text.show(appendTokens([], fromEntries(tokens)));
  const details = [counted(tokens.length, "token"), ...(isGreedy ? ["the greedy choice"] : [])];
  return [
    element("div", {}, text.node, facts(details)),
    element("span", { class: "chance" }, bar(logShare), percent(logShare)),
    decimal(logprob),
  ];
}
