// Cells for the lists of a measured text: a span in its context, and its probability.

import { element } from "./dom.js";
import { bits, exactPercent } from "./scale.js";
import { visible } from "./tokens.js";

const CONTEXT_CHARS = 24;

/** A button that shows a span of `text` after the words before it, and focuses it in `view`. */
export function excerpt(text, start, end, view) {
  const span = text.slice(start, end);
  const name = /^ ?\S+( \S+)*$/.test(span) ? span.trim() : visible(span);
  const space = span.startsWith(" ") && !name.startsWith("␣") ? " " : "";
  const [rest] = /\S$/.test(span) ? text.slice(end).match(/^[\p{L}\p{N}]{0,12}/u) : [""];
  const parts = [contextOf(text.slice(0, start)) + space, element("mark", {}, name), rest];
  const button = element("button", { type: "button", class: "excerpt", dir: "auto" }, ...parts);
  button.addEventListener("click", () => view.focusAt(start));
  return button;
}

function contextOf(before) {
  const characters = [...before.replace(/\s+/g, " ")];
  if (characters.length <= CONTEXT_CHARS) return characters.join("");
  const tail = characters.slice(-CONTEXT_CHARS).join("");
  return `…${tail.replace(/^\S* (?=\S)/, "")}`;
}

export function probability({ logprob, surprisal }) {
  const inBits = element("small", {}, `${bits(surprisal)} bits`);
  return element("div", {}, exactPercent(logprob), inBits);
}
