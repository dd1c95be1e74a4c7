// The measure mode: how well each model predicts a text.

import { fetchJson } from "./api.js";
import { differenceTable, largestDifferences, sharedSpans } from "./differences.js";
import { announce, element } from "./dom.js";
import { MEASURE } from "./examples.js";
import { counted, facts, notices } from "./facts.js";
import { modelNamed } from "./models.js";
import { columns, setUpResults } from "./results.js";
import { bits, perplexity } from "./scale.js";
import { numAlternatives } from "./settings.js";
import { surpriseTable } from "./surprises.js";
import { TokenText } from "./token-text.js";
import { piecesOfText } from "./tokens.js";

const UNDERLINES = "Underlined and numbered: where the models differ most, as listed below.";
const TOKENIZERS =
  "These models cut the text into different tokens. " +
  "Perplexity is per token, so compare their bits instead.";

export function setUpMeasure(panel) {
  const { text } = panel.querySelector("form").elements;

  function requestFor(model) {
    const body = {
      model: model.name,
      context: "",
      continuations: [text.value],
      by: "token",
      // The list of surprises names what the model expected, which takes one alternative.
      top_logprobs: Math.min(Math.max(numAlternatives(), 1), model.max_logprobs ?? Infinity),
    };
    return { mode: "measure", route: "v1/loglikelihood", body };
  }

  setUpResults(panel, {
    requestFor,
    send: (results, signal) => results.map((result) => measure(result, signal)),
    draw,
    examples: () => MEASURE,
    ifTooLong: "Shorten the text.",
  });
}

async function measure(result, signal) {
  const { route, body } = result.request;
  if (modelNamed(body.model).is_encoder_decoder)
    throw new Error("An encoder-decoder model scores only an answer to an input. Use Scoring.");
  const reply = await fetchJson(route, body, signal);
  const [score] = reply.data;
  if (!score.tokens.length) throw new Error("The text has no token to score. Write a longer one.");
  result.reply = reply;
  announce(`Perplexity under ${body.model}: ${perplexity(score.perplexity)}`);
}

function draw(results) {
  const [text] = results[0].request.body.continuations;
  const measured = results.filter(({ reply }) => reply).map((result) => withTokens(result, text));
  const overview = ({ request }) => {
    const one = measured.find((other) => other.request === request);
    return element("div", {}, ...totals(one), one.view.node);
  };
  return [
    columns(results, overview),
    ...(measured.length > 1 ? comparison(measured, text) : []),
    columns(measured, (one) => surpriseTable(one, text)),
  ];
}

/** Adds the result's `pieces`, and the `view` that shows them. */
function withTokens(result, text) {
  const pieces = piecesOfText(text, result.reply.data[0].tokens);
  const view = new TokenText("Tokens of the text");
  view.setLead(text.slice(0, pieces[0].start));
  view.show(pieces);
  return { ...result, pieces, view };
}

function totals({ pieces, reply: { data: [score], start_token: startToken, warnings = [] } }) {
  const figure = (name, value) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const start = startToken
    ? `Read after the start token ${startToken}`
    : "No start token, so the first token is not scored";
  return [
    element(
      "dl",
      { class: "totals" },
      figure("Perplexity", perplexity(score.perplexity)),
      figure("Total bits", bits(pieces.reduce((sum, { surprisal }) => sum + surprisal, 0))),
      figure("Bits per byte", score.bits_per_byte?.toFixed(3) ?? "∞"),
    ),
    facts([counted(score.tokens.length, "token"), start, ...windowFacts(score.tokens)]),
    ...notices(warnings),
  ];
}

/** A token's context stops growing only where the server began a new window. */
function windowFacts(tokens) {
  const lengths = tokens.map((token) => token.context_tokens);
  const atNewWindows = lengths.filter((length, i) => length <= lengths[i - 1]);
  if (!atNewWindows.length) return [];
  const least = Math.min(...atNewWindows).toLocaleString("en");
  return [`Scored in ${atNewWindows.length + 1} windows, with ${least} or more tokens of overlap`];
}

function comparison(measured, text) {
  const spans = sharedSpans(...measured.map(({ pieces }) => pieces));
  const largest = largestDifferences(spans);
  largest.forEach(({ start, end }, i) => {
    for (const { view } of measured) view.underline(start, end, i + 1);
  });
  const tokenizeAlike = measured.every(({ pieces }) => pieces.length === spans.length);
  const hints = [largest.length && UNDERLINES, !tokenizeAlike && TOKENIZERS].filter(Boolean);
  const hint = element("p", { class: "hint" }, hints.join(" "));
  return [hint, differenceTable(largest, measured, text)];
}
