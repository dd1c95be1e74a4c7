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
  #numEchoed;

  constructor(echoedPrompt = "") {
    this.#numEchoed = [...echoedPrompt].length; // the server counts code points
  }

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    const { delta, logprobs } = choice;
    this.text += choice.text ?? delta.content ?? "";
    this.reasoning += delta?.reasoning ?? "";
    if (logprobs) {
      const tokens = delta ? fromEntries(logprobs.content) : fromArrays(logprobs, this.#numEchoed);
      appendTokens(this.pieces, tokens);
    }
    if (choice.finish_reason) this.#finish(choice);
  }

  /** Tokens come as one run, thinking included. This is the number of pieces before the answer. */
  get numThoughtPieces() {
    const thought = this.reasoning.trim();
    if (!thought) return 0;
    const spelled = this.#spelled();
    const thoughtStart = spelled.indexOf(thought);
    const answer = this.text.trim();
    if (!answer) return this.pieces.length;
    if (thoughtStart < 0) return 0;
    const thoughtEnd = thoughtStart + thought.length;
    // Markers such as </think> lie between the two, and a short answer may occur inside one.
    const [marker] = spelled.slice(thoughtEnd).match(/^\s*(<\/\w+>)?/);
    const start = spelled.indexOf(answer, thoughtEnd + marker.length);
    return this.pieces.filter((piece) => piece.start + piece.text.length <= start).length;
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
      const cut = this.#spelled().lastIndexOf(this.stopReason);
      this.pieces = this.pieces.map((piece) => {
        const numKept = Math.max(cut - piece.start, 0);
        return cut >= 0 && numKept < piece.text.length ? { ...piece, numKept } : piece;
      });
    } else if (["EOS_TOKEN", "STOP_SEQUENCE"].includes(this.cause) && this.pieces.length) {
      this.pieces.push({ ...this.pieces.pop(), isEnd: true });
    }
  }
}
