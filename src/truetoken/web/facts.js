// The small print under a result.

import { element } from "./dom.js";
import { perplexity } from "./scale.js";

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function facts(texts) {
  return element("ul", { class: "facts" }, ...texts.map((text) => element("li", {}, text)));
}

export function usageFacts(usage) {
  if (!usage) return [];
  const cached = (usage.prompt_tokens_details?.cached_tokens ?? 0).toLocaleString("en");
  const read = `${counted(usage.prompt_tokens, "prompt token")}, ${cached} cached`;
  return usage.completion_tokens ? [read, counted(usage.completion_tokens, "new token")] : [read];
}

export const notices = (texts) => texts.map((text) => element("p", { class: "notice" }, text));

export function perplexityFacts(pieces) {
  const tokens = pieces.flatMap((piece) => piece.tokens);
  if (!tokens.length) return [];
  const mean = tokens.reduce((sum, { logprob }) => sum + logprob, 0) / tokens.length;
  return [`perplexity of the new tokens ${perplexity(Math.exp(-mean))}`];
}
