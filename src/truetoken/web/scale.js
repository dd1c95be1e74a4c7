// How a probability is shown: its colour level, its number, and the legend.

import { element } from "./dom.js";

const FLOORS_PERCENT = [90, 50, 10, 1, 0.1, 0.01, 0]; // theme.css has a colour for each

export function levelOf(logprob) {
  return FLOORS_PERCENT.findIndex((floor) => 100 * Math.exp(logprob) >= floor);
}

/** Never rounds to certainty, or to impossibility. */
export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  if (value < 0.01) return "<0.01%";
  if (value > 99.9 && logprob < 0) return ">99.9%";
  return `${value.toFixed(value < 1 ? 2 : 1)}%`;
}

/** For lists of unlikely tokens, where `percent` would give them all as "<0.01%". */
export function exactPercent(logprob) {
  const value = 100 * Math.exp(logprob);
  if (value >= 0.1) return percent(logprob);
  return `${value >= 1e-5 ? value.toPrecision(2) : value.toExponential(1)}%`;
}

export const bits = (value) => (value === Infinity ? "∞" : value.toFixed(1));

/** The API sends null for infinity. */
export function perplexity(value) {
  if (value === null) return "∞";
  return value < 1e6 ? value.toFixed(2) : value.toExponential(2);
}

export const decimal = (logprob) => logprob.toFixed(3).replace("-", "−");

export function bar(logprob) {
  const fill = element("span");
  fill.style.width = `${100 * Math.exp(logprob)}%`;
  return element("span", { class: "bar", "aria-hidden": "true" }, fill);
}

export function drawLegend(list) {
  const labelOf = (floor, level) => (floor ? `≥${floor}` : `<${FLOORS_PERCENT[level - 1]}`);
  const steps = FLOORS_PERCENT.map((floor, level) =>
    element("li", { "data-level": level }, labelOf(floor, level)),
  );
  list.replaceChildren(...steps);
}
