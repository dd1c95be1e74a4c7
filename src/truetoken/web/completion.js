// The completion mode.

import { COMPLETION, TASKS } from "./examples.js";
import { followModel, modelNamed } from "./models.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { columns, setUpResults } from "./results.js";
import { numAlternatives, sampling } from "./settings.js";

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

export function setUpCompletion(panel) {
  const { prompt } = panel.querySelector("form").elements;
  const wordingFor = (model) => (model.is_encoder_decoder ? ANSWERING : CONTINUING);

  function requestFor(model) {
    const body = { model: model.name, prompt: prompt.value, ...sampling("completion") };
    body.logprobs = numAlternatives();
    return { mode: "completion", route: "v1/completions", body };
  }

  setUpResults(panel, {
    requestFor,
    send,
    draw: (results) => [columns(results, endedNode)],
    examples: (model) => wordingFor(model).examples,
    ifTooLong: "Shorten the prompt.",
  });
  followModel((model) => {
    const wording = wordingFor(model);
    panel.querySelector(".intro h2").textContent = wording.title;
    panel.querySelector(".intro p").textContent = wording.explanation;
    prompt.placeholder = wording.placeholder;
  });
}

function send(results, signal, show) {
  const views = results.map((result) => {
    const { model, prompt } = result.request.body;
    result.reply = new Reply();
    result.lead = modelNamed(model).is_encoder_decoder ? "" : prompt;
    return new ReplyView(result.reply, { lead: result.lead, isCompletion: true });
  });
  show([columns(results, (_, i) => views[i].node)]);
  return views.map((view, i) => view.stream(results[i].request, signal));
}

function endedNode({ request, reply, lead }) {
  return new ReplyView(Reply.restore(reply), { lead, isCompletion: true }).showEnded(request).node;
}
