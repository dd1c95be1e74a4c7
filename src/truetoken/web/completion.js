// The completion mode.

import { COMPLETION, TASKS } from "./examples.js";
import { comparedModels, followModel } from "./models.js";
import { columns, setUpPanel } from "./panel.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { isOn, numAlternatives, sampling } from "./settings.js";
import { keep } from "./store.js";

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
  const output = panel.querySelector(".output");
  const { prompt } = panel.querySelector("form").elements;
  const wordingFor = (model) => (model.is_encoder_decoder ? ANSWERING : CONTINUING);
  // One for each model: the request, its reply, and the text that stands before the tokens.
  let results = (keep("completion", () => results) ?? []).map((result) => ({
    ...result,
    reply: Reply.restore(result.reply),
  }));

  function requestFor(model) {
    const body = { model: model.name, prompt: prompt.value, ...sampling() };
    body.logprobs = numAlternatives();
    if (isOn("echo") && !model.is_encoder_decoder) body.echo = true;
    return { route: "v1/completions", body };
  }

  function show() {
    const viewOf = ({ reply, lead }) => new ReplyView(reply, { lead, isCompletion: true });
    const views = results.map(viewOf);
    const nodes = views.map(({ node }) => node);
    output.replaceChildren(...(nodes.length ? [columns(requestsOf(results), nodes)] : []));
    return views;
  }

  const showEnded = () => show().forEach((view, i) => view.showEnded(results[i].request));

  async function run(requests, signal) {
    const [before, models] = [results, comparedModels()];
    results = requests.map((request, i) => {
      const { echo, prompt: text } = request.body;
      const lead = echo || models[i].is_encoder_decoder ? "" : text;
      return { request, reply: new Reply(echo ? text : ""), lead };
    });
    const streams = show().map((view, i) => view.stream(requests[i], signal));
    const failure = (await Promise.allSettled(streams)).find(({ reason }) => reason);
    if (results.every(({ reply }) => reply.isEmpty)) {
      results = before;
      showEnded();
    }
    if (failure) throw failure.reason;
  }

  setUpPanel(panel, {
    requests: () => comparedModels().map(requestFor),
    shown: () => (results[0]?.request.body.prompt === prompt.value ? requestsOf(results) : null),
    run,
    examples: (model) => wordingFor(model).examples,
    ifTooLong: "Shorten the prompt.",
  });
  followModel((model) => {
    const wording = wordingFor(model);
    panel.querySelector(".intro h2").textContent = wording.title;
    panel.querySelector(".intro p").textContent = wording.explanation;
    prompt.placeholder = wording.placeholder;
  });
  showEnded();
}

const requestsOf = (results) => results.map(({ request }) => request);
