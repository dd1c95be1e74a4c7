// Where two models differ on one text.

import { element, table } from "./dom.js";
import { excerpt, probability } from "./excerpt.js";
import { bits } from "./scale.js";

const NUM_LISTED = 5;
const SMALLEST_GAP_BITS = 0.1; // a smaller one would print as about 0

/**
 * The shortest spans that begin and end at a token boundary of both models, as { start, end,
 * scores }, with a { logprob, surprisal } for each model. Only on these spans do two tokenizers
 * give probabilities of the same text.
 */
export function sharedSpans(first, second) {
  const endOf = ({ start, text }) => start + text.length;
  const boundaries = (pieces) => [pieces[0].start, ...pieces.map(endOf)];
  const inSecond = new Set(boundaries(second));
  const cuts = boundaries(first).filter((offset) => inSecond.has(offset));
  const zero = () => ({ logprob: 0, surprisal: 0 });
  const spans = cuts.slice(1).map((end, i) => ({ start: cuts[i], end, scores: [zero(), zero()] }));
  [first, second].forEach((pieces, side) => {
    let index = 0;
    for (const { start, logprob, surprisal } of pieces) {
      while (spans[index]?.end <= start) index++;
      if (!spans[index] || start < spans[index].start) continue;
      spans[index].scores[side].logprob += logprob;
      spans[index].scores[side].surprisal += surprisal;
    }
  });
  return spans;
}

const gapOf = ({ scores: [first, second] }) => Math.abs(first.surprisal - second.surprisal);

export function largestDifferences(spans) {
  const differing = spans.filter((span) => gapOf(span) >= SMALLEST_GAP_BITS);
  return differing.sort((a, b) => gapOf(b) - gapOf(a)).slice(0, NUM_LISTED);
}

/** In a narrow column, a name wraps after its owner before it wraps anywhere else. */
function wrappingAtSlash(name) {
  return element("span", {}, ...name.split(/(?<=\/)/).map((part) => element("span", {}, part)));
}

export function differenceTable(spans, measured, text) {
  const names = measured.map(({ request }) => wrappingAtSlash(request.body.model));
  const rowOf = (span, i) => [
    element(
      "div",
      { class: "numbered" },
      element("span", { class: "number" }, String(i + 1)),
      excerpt(text, span.start, span.end, measured[0].view),
    ),
    ...span.scores.map(probability),
    `${bits(gapOf(span))} bits`,
  ];
  const list = spans.length
    ? table("listing", ["Text", ...names, "Gap"], spans.map(rowOf))
    : element("p", { class: "hint" }, "They agree on every token, to within 0.1 bits.");
  const title = element("h2", {}, "Where the models differ most");
  return element("div", { class: "differences" }, title, list);
}
