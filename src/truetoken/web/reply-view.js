// Shows one generated reply while it streams: its reasoning, its tokens and how it ended.

import { fetchChunks } from "./api.js";
import { announce, element } from "./dom.js";
import { facts, usageFacts } from "./facts.js";
import { TokenText } from "./token-text.js";

const CAUSES = {
  EOS_TOKEN: "The model ended its text",
  STOP_SEQUENCE: "Met a stop token",
  MAX_TOKENS: "Reached max tokens",
  TOKEN_LIMIT: "The context is full",
  TIME_LIMIT: "Ran out of time",
};
const FOLLOW_WITHIN_PX = 80;

export class ReplyView {
  #reply;
  #answer = new TokenText("Tokens of the reply");
  #thought = new TokenText("Tokens of the reasoning");
  #reasoning = element(
    "details",
    { class: "reasoning", open: "", hidden: "" },
    element("summary", {}, "Reasoning"),
    this.#thought.node,
  );

  /** `lead` is plain text that the tokens continue. */
  constructor(reply, lead = "") {
    this.#reply = reply;
    this.#answer.setLead(lead);
    this.node = element("div", { class: "reply" }, this.#reasoning, this.#answer.node);
  }

  /** Whatever has arrived stays on show when the stream fails or is stopped. */
  async stream({ route, body }, signal) {
    const reply = this.#reply;
    let frame = null;
    this.node.setAttribute("aria-busy", "true");
    try {
      for await (const chunk of fetchChunks(route, body, signal)) {
        reply.add(chunk);
        frame ??= requestAnimationFrame(() => {
          frame = null;
          following(this.node, () => this.#draw());
        });
      }
    } finally {
      cancelAnimationFrame(frame);
      const ending = endingOf(reply, signal.aborted);
      following(this.node, () => {
        this.#draw();
        this.node.append(facts([ending, ...usageFacts(reply.usage)]));
      });
      this.node.removeAttribute("aria-busy");
      announce(`${reply.text} (${ending})`);
    }
  }

  #draw() {
    const { pieces, reasoning, numThoughtPieces } = this.#reply;
    this.#reasoning.hidden = !reasoning.trim();
    this.#thought.setLead(numThoughtPieces ? "" : reasoning);
    this.#thought.show(pieces.slice(0, numThoughtPieces));
    this.#answer.show(pieces.slice(numThoughtPieces));
  }
}

function endingOf({ finishReason, cause, stopReason }, wasStopped) {
  if (!finishReason) return wasStopped ? "Stopped by you" : "Broke off";
  const why = typeof stopReason === "string" ? `Met ${JSON.stringify(stopReason)}` : CAUSES[cause];
  return `${why} (${finishReason})`;
}

/** Keeps the end of the page in view through a change, unless the reader has scrolled away. */
function following(node, change) {
  const page = document.documentElement;
  const isAtEnd = page.scrollHeight - scrollY - innerHeight < FOLLOW_WITHIN_PX;
  change();
  const isOnShow = node.offsetParent !== null;
  if (isAtEnd && isOnShow) scrollTo(0, page.scrollHeight);
}
