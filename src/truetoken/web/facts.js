// The small print under a result.

import { element } from "./dom.js";
import { decimal } from "./scale.js";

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

/** The total and mean logprob and the perplexity, of the prompt and of the output apart. */
export function summary(pieces) {
  const scored = pieces.flatMap(({ tokens }) => tokens).filter(({ logprob }) => logprob !== null);
  const rows = [
    summaryRow("Prompt", scored.filter(({ inPrompt }) => inPrompt)),
    summaryRow("Output", scored.filter(({ inPrompt }) => !inPrompt)),
  ];
  if (!scored.length) return "";
  const titles = ["Logprob of", "Tokens", "Total", "Mean", "Perplexity"];
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  const parts = [element("thead", {}, head), element("tbody", {}, ...rows)];
  return element("table", { class: "summary" }, ...parts);
}

function summaryRow(title, tokens) {
  if (!tokens.length) return null;
  const total = tokens.reduce((sum, { logprob }) => sum + logprob, 0);
  const mean = total / tokens.length;
  const perplexity = Math.exp(-mean);
  const short = perplexity < 1e6 ? perplexity.toFixed(2) : perplexity.toExponential(2);
  const cells = [String(tokens.length), decimal(total), decimal(mean), short];
  const name = element("th", { scope: "row" }, title);
  return element("tr", {}, name, ...cells.map((text) => element("td", {}, text)));
}
