// The card of alternatives that opens on a token at hover, focus or tap.
// The pointer passes through it to the tokens beneath, unless a click or a tap has pinned it.

import { element } from "./dom.js";
import { bar, decimal, percent } from "./scale.js";
import { visible } from "./tokens.js";

const GAP_PX = 8;
const LINGER_MS = 150; // long enough for the pointer to cross the gap onto a pinned card
const popover = document.getElementById("popover");
let anchor = null;
let closing = null;

/** `pieceOf` gives the piece that a token's element shows. */
export function attachPopover(list, pieceOf) {
  const openOnTarget = ({ target }) => {
    const span = target.closest(".token");
    if (span) open(span, pieceOf(span));
  };
  list.addEventListener("focusin", openOnTarget);
  list.addEventListener("click", (event) => {
    if (!getSelection().isCollapsed) return;
    openOnTarget(event);
    popover.classList.add("pinned");
  });
  list.addEventListener("pointermove", forMouse(openOnTarget));
  list.addEventListener("pointerleave", forMouse(closeSoon));
  list.addEventListener("focusout", closeSoon);
  list.addEventListener("keydown", scrollByKey);
}

popover.addEventListener("pointerenter", () => clearTimeout(closing));
popover.addEventListener("pointerleave", forMouse(closeSoon));
popover.addEventListener("mousedown", (event) => event.preventDefault()); // the token keeps focus
addEventListener("keydown", ({ key }) => key === "Escape" && close());
addEventListener("pointerdown", ({ target }) => target.closest(".token, #popover") || close());
addEventListener("pointermove", () => anchor?.isConnected === false && close());
addEventListener("scroll", place, { passive: true, capture: true });
addEventListener("resize", place);

function forMouse(handle) {
  return (event) => event.pointerType === "mouse" && handle(event);
}

/** The card never takes focus, so a token's keys scroll it when it is taller than its room. */
function scrollByKey(event) {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!direction || popover.scrollHeight <= popover.clientHeight) return;
  event.preventDefault();
  popover.scrollBy(0, (direction * popover.clientHeight) / 2);
}

function open(span, piece) {
  clearTimeout(closing);
  if (span === anchor) return;
  close();
  anchor = span;
  span.setAttribute("aria-describedby", popover.id);
  popover.replaceChildren(...notesOn(piece), ...piece.tokens.map(tableOf));
  popover.hidden = false;
  popover.scrollTop = 0;
  place();
}

function close() {
  anchor?.removeAttribute("aria-describedby");
  anchor = null;
  popover.hidden = true;
  popover.classList.remove("pinned");
}

function closeSoon() {
  clearTimeout(closing);
  closing = setTimeout(close, LINGER_MS);
}

/** On the side of the token that has room, and always within the main column. */
function place() {
  if (!anchor) return;
  // A token that wraps may leave only its space on the line before.
  const [box] = [...anchor.getClientRects()].sort((a, b) => b.width - a.width);
  if (!box?.width) return close();
  const { style } = popover;
  const [above, below] = [box.top - 2 * GAP_PX, innerHeight - box.bottom - 2 * GAP_PX];
  const goesBelow = popover.scrollHeight <= below || below >= above;
  style.maxHeight = `${goesBelow ? below : above}px`;
  style.top = `${goesBelow ? box.bottom + GAP_PX : box.top - GAP_PX - popover.offsetHeight}px`;
  const rightmost =
    popover.parentElement.getBoundingClientRect().right - popover.offsetWidth - GAP_PX;
  style.left = `${Math.max(GAP_PX, Math.min(box.left - GAP_PX, rightmost))}px`;
}

function notesOn({ tokens, logprob, isEnd, numKept }) {
  const notes = [
    tokens.length > 1 &&
      `${tokens.length} tokens spell this text. Together they have ${percent(logprob)}.`,
    isEnd && "This token ended the reply, and is not part of its text.",
    numKept !== undefined && "The stop string is not part of the reply’s text.",
  ].filter(Boolean);
  return notes.length ? [element("p", {}, notes.join(" "))] : [];
}

function tableOf(token) {
  const isChosen = ({ text }) => text === token.text;
  const rows = token.alternatives.some(isChosen)
    ? token.alternatives
    : [...token.alternatives, token];
  const titles = [token.rank ? `Token (rank ${token.rank})` : "Token", "Probability", "Logprob"];
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  const body = rows.map((row) => rowOf(row, isChosen(row)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...body));
}

function rowOf({ text, logprob }, isChosen) {
  const mark = isChosen && element("span", { class: "unseen" }, " (this token)");
  return element(
    "tr",
    isChosen ? { class: "chosen" } : {},
    element("th", { scope: "row" }, element("bdi", {}, visible(text)), mark),
    element("td", {}, element("span", { class: "chance" }, bar(logprob), percent(logprob))),
    element("td", {}, decimal(logprob)),
  );
}
