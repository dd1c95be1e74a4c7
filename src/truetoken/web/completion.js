// The completion mode.

import { COMPLETION, TASKS } from "./examples.js";
import { setUpPanel } from "./panel.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { isOn, numAlternatives, sampling } from "./settings.js";

const CONTINUING = {
  title: "Start a text, and the model goes on",
  explanation: "The prompt is read as it stands, with no chat template around it.",
  placeholder: "The beginning of a text",
  examples: COMPLETION,
};
const ANSWERING = {
  title: "Give the model a task",
  explanation: "This is an encoder-decoder model: it reads your prompt and writes a new text.",
  placeholder: "A task and its input",
  examples: TASKS,
};

export function setUpCompletion(panel, model) {
  const wording = model.is_encoder_decoder ? ANSWERING : CONTINUING;
  const output = panel.querySelector(".output");
  const { prompt } = panel.querySelector("form").elements;
  panel.querySelector(".intro h2").textContent = wording.title;
  panel.querySelector(".intro p").textContent = wording.explanation;
  prompt.placeholder = wording.placeholder;

  function request() {
    const body = { model: model.name, prompt: prompt.value, ...sampling() };
    body.logprobs = numAlternatives();
    if (isOn("echo")) body.echo = true;
    return { route: "v1/completions", body };
  }

  async function run(sent, signal) {
    const { echo, prompt: text } = sent.body;
    const reply = new Reply(echo ? text : "");
    const view = new ReplyView(reply, echo || model.is_encoder_decoder ? "" : text);
    output.replaceChildren(view.node);
    try {
      await view.stream(sent, signal);
    } finally {
      if (!reply.pieces.length && !reply.finishReason) output.replaceChildren();
    }
  }

  setUpPanel(panel, { request, run, examples: wording.examples });
}
