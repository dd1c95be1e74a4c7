// The small print under a result.

import { element } from "./dom.js";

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
