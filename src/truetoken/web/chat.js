// The chat mode.

import { element } from "./dom.js";
import { CHAT } from "./examples.js";
import { setUpPanel } from "./panel.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { numAlternatives, sampling, systemMessage } from "./settings.js";

export function setUpChat(panel, model) {
  if (!model.has_chat_template) {
    for (const child of panel.children) child.hidden = child.id !== "no-chat";
    return;
  }
  const thread = panel.querySelector(".output");
  const { message: draft, "reset-chat": reset } = panel.querySelector("form").elements;
  let history = [];

  /** With nothing typed, it is the request for the last reply. */
  function request() {
    const isNew = draft.value || !history.length;
    const turns = isNew
      ? [...history, { role: "user", content: draft.value }]
      : history.slice(0, -1);
    const system = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
    const logprobs = { logprobs: true, top_logprobs: numAlternatives() };
    const body = { model: model.name, messages: [...system, ...turns], ...sampling(), ...logprobs };
    return { route: "v1/chat/completions", body };
  }

  async function run(sent, signal) {
    const asked = sent.body.messages.at(-1);
    const reply = new Reply();
    const view = new ReplyView(reply);
    const turn = turnOf(asked.content, view);
    thread.append(turn);
    draft.value = "";
    reset.hidden = true;
    scrollTo(0, document.documentElement.scrollHeight);
    try {
      await view.stream(sent, signal);
    } finally {
      if (reply.pieces.length || reply.finishReason) {
        history.push(asked, { role: "assistant", content: reply.text });
      } else {
        // Nothing came, so the message goes back to be mended or sent again.
        turn.remove();
        draft.value = [asked.content, draft.value].filter(Boolean).join("\n");
      }
      reset.hidden = !history.length;
    }
  }

  reset.addEventListener("click", () => {
    history = [];
    thread.replaceChildren();
    panel.querySelector(".error").textContent = "";
    reset.hidden = true;
    draft.focus();
  });
  // A touch keyboard has no Shift+Enter, so there Enter stays a line break.
  const sendsOnEnter = !matchMedia("(pointer: coarse)").matches;
  setUpPanel(panel, { request, run, examples: CHAT, sendsOnEnter });
}

function turnOf(question, view) {
  return element(
    "article",
    { class: "turn" },
    element("h2", { class: "unseen" }, "You"),
    element("p", { class: "question", dir: "auto" }, question),
    element("h2", { class: "unseen" }, "The model"),
    view.node,
  );
}
