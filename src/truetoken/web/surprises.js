// The tokens of a text that a model found least likely.

import { element, table } from "./dom.js";
import { excerpt, probability } from "./excerpt.js";
import { percent } from "./scale.js";
import { visible } from "./tokens.js";

const NUM_LISTED = 5;

export function surpriseTable({ pieces, view }, text) {
  const listed = pieces.toSorted((a, b) => b.surprisal - a.surprisal).slice(0, NUM_LISTED);
  const rowOf = (piece) => [
    excerpt(text, piece.start, piece.start + piece.text.length, view),
    probability(piece),
    expected(piece),
  ];
  return element(
    "div",
    { class: "surprises" },
    element("h3", {}, "Most surprising tokens"),
    table("listing", ["Token", "Probability", "Expected"], listed.map(rowOf)),
  );
}

function expected({ tokens: [{ alternatives: [best] }] }) {
  if (!best) return ""; // the server gives no alternatives
  const name = element("bdi", { class: "expected" }, visible(best.text));
  return element("div", {}, name, element("small", {}, percent(best.logprob)));
}
