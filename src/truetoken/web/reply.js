// Folds the chunks of a chat or a completion into one reply.

import { appendTokens, fromArrays, fromEntries } from "./tokens.js";

export class Reply {
  text = "";
  reasoning = "";
  pieces = [];
  cause = null;
  finishReason = null;
  stopReason = null;
  usage = null;
  calls = []; // each has an id, a name and its arguments as text
  warnings = [];
  wasStopped = false;

  /** From what JSON kept of one. */
  static restore(saved) {
    return Object.assign(new Reply(), saved);
  }

  add({ choices: [choice], usage, warnings = [] }) {
    this.warnings.push(...warnings);
    this.usage = usage ?? this.usage;
    if (!choice) return;
    const { delta, logprobs } = choice;
    this.text += choice.text ?? delta.content ?? "";
    this.reasoning += delta?.reasoning ?? "";
    for (const { index, id, function: part } of delta?.tool_calls ?? []) {
      this.calls[index] ??= { id, name: part.name, arguments: "" };
      this.calls[index].arguments += part.arguments ?? "";
    }
    if (logprobs) {
      const tokens = delta ? fromEntries(logprobs.content) : fromArrays(logprobs);
      appendTokens(this.pieces, tokens);
    }
    if (choice.finish_reason) this.#finish(choice);
  }

  get isEmpty() {
    return !this.pieces.length && !this.finishReason;
  }

  /** A call that was cut short cannot be answered, nor sent back. */
  get wholeCalls() {
    return this.finishReason === "tool_calls" ? this.calls : [];
  }

  /** As it goes into the next request's history. */
  get message() {
    const calls = this.wholeCalls.map(({ id, ...f }) => ({ id, type: "function", function: f }));
    return { role: "assistant", content: this.text, ...(calls.length ? { tool_calls: calls } : {}) };
  }

  /** Tokens come as one run. This cuts it into the reasoning, the answer and the tool calls. */
  get sections() {
    const [spelled, thought, answer] = [this.#spelled(), this.reasoning.trim(), this.text.trim()];
    if (thought && !answer && !this.calls.length) return [this.pieces, [], []];
    let start = 0;
    if (thought && spelled.includes(thought)) {
      start = spelled.indexOf(thought) + thought.length;
      // A marker such as </think> follows, and a short answer may occur inside it.
      start += spelled.slice(start).match(/^\s*(<\/\w+>|\[\/\w+\])?\s*/)[0].length;
    }
    const found = spelled.indexOf(answer, start);
    if (thought && start && found >= 0) start = found;
    const end = !this.calls.length || found < 0 ? Infinity : found + answer.length;
    const first = start && this.pieces.filter((p) => p.start + p.text.length <= start).length;
    const last = Math.max(first, this.pieces.filter((piece) => piece.start < end).length);
    return [[0, first], [first, last], [last]].map((range) => this.pieces.slice(...range));
  }

  #spelled() {
    return this.pieces.map((piece) => piece.text).join("");
  }

  /** Marks what was sampled but is not part of the text: `isEnd`, or all after `numKept` units. */
  #finish(choice) {
    this.cause = choice.finish_cause;
    this.finishReason = choice.finish_reason;
    this.stopReason = choice.stop_reason;
    if (typeof this.stopReason === "string") {
      // The API cuts at the first match in the output, and that ends within the last token.
      const earliest = (this.pieces.at(-1)?.start ?? 0) - this.stopReason.length + 1;
      const cut = this.#spelled().indexOf(this.stopReason, earliest);
      this.pieces = this.pieces.map((piece) => {
        const numKept = Math.max(cut - piece.start, 0);
        return cut >= 0 && numKept < piece.text.length ? { ...piece, numKept } : piece;
      });
    } else if (["EOS_TOKEN", "STOP_SEQUENCE"].includes(this.cause) && this.pieces.length) {
      this.pieces.push({ ...this.pieces.pop(), isEnd: true });
    }
  }
}
