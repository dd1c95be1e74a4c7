// A run of coloured tokens. It is one tab stop, and the arrow keys move within it.

import { element, indexAfterKey } from "./dom.js";
import { attachPopover } from "./popover.js";
import { levelOf, percent } from "./scale.js";
import { visible } from "./tokens.js";

export class TokenText {
  #pieces = [];
  #spans = [];
  #current = 0;
  #lead = element("span", { class: "lead" });
  #prose = element("span", { class: "unseen" }); // lets a screen reader read it in one go
  #list;
  #text;

  constructor(label) {
    const role = { role: "listbox", "aria-orientation": "horizontal", "aria-label": label };
    this.#list = element("span", role);
    this.#text = element("p", { class: "tokens", dir: "auto" }, this.#lead, this.#list);
    this.node = element("div", { class: "token-text" }, this.#prose, this.#text);
    this.#list.addEventListener("keydown", (event) => this.#move(event));
    this.#list.addEventListener("focusin", ({ target }) => this.#rove(this.#spans.indexOf(target)));
    attachPopover(this.#list, (span) => this.#pieces[this.#spans.indexOf(span)]);
  }

  setLead(text) {
    this.#lead.textContent = text;
  }

  /** Redraws only the pieces that are new objects, in place, so that focus survives a stream. */
  show(pieces) {
    for (const span of this.#spans.splice(pieces.length)) span.remove();
    pieces.forEach((piece, i) => {
      if (piece === this.#pieces[i]) return;
      this.#spans[i] ??= this.#list.appendChild(element("span", { role: "option", tabindex: -1 }));
      draw(this.#spans[i], piece);
    });
    this.#pieces = pieces;
    this.#list.hidden = !pieces.length;
    this.#prose.textContent = pieces.map(keptText).join("");
    if (pieces.length) this.#rove(Math.min(this.#current, pieces.length - 1));
  }

  /** Underlines the pieces between two offsets, and puts `number` after the last. */
  underline(start, end, number) {
    const isInside = (piece) => start <= piece.start && piece.start < end;
    const spans = this.#spans.filter((_, i) => isInside(this.#pieces[i]));
    for (const span of spans) span.classList.add("differs");
    spans.at(-1).dataset.number = number;
  }

  focusAt(offset) {
    this.#spans[this.#pieces.findLastIndex(({ start }) => start <= offset)].focus();
  }

  #rove(index) {
    this.#spans[this.#current]?.setAttribute("tabindex", -1);
    this.#spans[index].setAttribute("tabindex", 0);
    this.#current = index;
  }

  #move(event) {
    const forward = getComputedStyle(this.#text).direction === "rtl" ? -1 : 1;
    const index = indexAfterKey(event, this.#current, this.#spans.length, forward);
    if (index === undefined) return;
    event.preventDefault();
    this.#spans[index]?.focus();
  }
}

const keptText = ({ text, numKept, isEnd }) => (isEnd ? "" : text.slice(0, numKept));

function draw(span, { text, logprob, isEnd, numKept = text.length }) {
  const cut = text.slice(numKept);
  span.className = "token";
  span.classList.toggle("end", Boolean(isEnd));
  span.dataset.level = levelOf(logprob);
  span.setAttribute("aria-label", `${text.trim() || visible(text)}, ${percent(logprob)}`);
  span.replaceChildren(...withBreaks(text.slice(0, numKept)));
  if (cut) span.append(element("del", {}, ...withBreaks(cut)));
}

/** A line break has no width to colour or point at, so the style sheet draws a mark before it. */
function withBreaks(text) {
  const parts = text.split(/(\n)/).filter(Boolean);
  return parts.map((part) => (part === "\n" ? element("span", { class: "break" }, part) : part));
}
