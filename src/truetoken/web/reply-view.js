// Shows one generated reply while it streams: its reasoning, its tokens, its calls and its end.

import { fetchChunks } from "./api.js";
import { announce, element } from "./dom.js";
import { facts, notices, perplexityFacts, usageFacts } from "./facts.js";
import { following } from "./scroll.js";
import { TokenText } from "./token-text.js";

const CAUSES = {
  EOS_TOKEN: "The model ended its text",
  STOP_SEQUENCE: "Met a stop token",
  MAX_TOKENS: "Reached max tokens",
  TOKEN_LIMIT: "The context is full",
  TIME_LIMIT: "Ran out of time",
};
const INCOMPLETE = "The reply was cut short, so this call is left out of the conversation.";

export class ReplyView {
  #reply;
  #lead;
  #isCompletion;
  #answer = new TokenText("Tokens of the reply");
  #thought = new TokenText("Tokens of the reasoning");
  #callTokens = new TokenText("Tokens of the tool calls");
  #callList = element("div");
  #calls = element("div", { class: "calls", hidden: "" }, this.#callList);
  #reasoning = element(
    "details",
    { class: "reasoning", open: "", hidden: "" },
    element("summary", {}, "Reasoning"),
    this.#thought.node,
  );

  /** `lead` is plain text that the tokens continue. A completion ends with its perplexity. */
  constructor(reply, { lead = "", isCompletion = false } = {}) {
    [this.#reply, this.#lead, this.#isCompletion] = [reply, lead, isCompletion];
    this.#answer.setLead(lead);
    this.node = element("div", { class: "reply" }, this.#reasoning, this.#answer.node, this.#calls);
  }

  /** Whatever has arrived stays on show when the stream fails or is stopped. */
  async stream(request, signal) {
    const reply = this.#reply;
    let frame = null;
    this.node.setAttribute("aria-busy", "true");
    try {
      for await (const chunk of fetchChunks(request.route, request.body, signal)) {
        reply.add(chunk);
        frame ??= requestAnimationFrame(() => {
          frame = null;
          following(this.node, () => this.#draw());
        });
      }
    } finally {
      cancelAnimationFrame(frame);
      reply.wasStopped = signal.aborted;
      this.node.removeAttribute("aria-busy");
      following(this.node, () => this.showEnded(request));
      announce(`${reply.text} (${endingOf(reply)})`);
    }
  }

  showEnded({ body }) {
    const reply = this.#reply;
    this.#draw();
    if (reply.calls.length && !reply.wholeCalls.length) this.#markCallsIncomplete();
    const details = facts([
      endingOf(reply),
      ...usageFacts(reply.usage),
      ...(body.temperature === 0 ? [] : [`seed ${body.seed}`]),
      ...(this.#isCompletion ? perplexityFacts(reply.pieces) : [body.model]),
    ]);
    this.node.append(...notices(reply.warnings), details);
    return this;
  }

  #markCallsIncomplete() {
    this.#calls.classList.add("incomplete");
    for (const label of this.#callList.querySelectorAll(".label"))
      label.textContent = "Incomplete tool call";
    this.#callList.append(...notices([INCOMPLETE]));
  }

  #draw() {
    const { pieces, text, reasoning, calls } = this.#reply;
    const [thought, answer, called] = this.#reply.sections;
    this.#reasoning.hidden = !reasoning.trim();
    this.#thought.setLead(thought.length ? "" : reasoning);
    this.#thought.show(thought);
    this.#answer.setLead(this.#lead + (pieces.length ? "" : text));
    this.#answer.show(answer);
    this.#calls.hidden = !calls.length;
    this.#callList.replaceChildren(...calls.map(callNode));
    if (called.length && !this.#callTokens.node.parentNode)
      this.#calls.append(this.#callTokens.node);
    this.#callTokens.show(called);
  }
}

/** The arguments stay as the model wrote them: parsing would round their large numbers. */
function callNode(call) {
  return element(
    "div",
    { class: "call" },
    element("h3", {}, element("span", { class: "label" }, "Tool call"), " ", call.name),
    element("pre", {}, call.arguments),
  );
}

function endingOf({ finishReason, cause, stopReason, wasStopped }) {
  if (!finishReason) return wasStopped ? "Stopped by you" : "Broke off";
  if (finishReason === "tool_calls") return "Called a tool (tool_calls)";
  const why = typeof stopReason === "string" ? `Met ${JSON.stringify(stopReason)}` : CAUSES[cause];
  return `${why} (${finishReason})`;
}
