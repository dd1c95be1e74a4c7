// The chat mode. A turn is the message that was sent, the request that carried it, and its reply.
// Where a reply calls several tools, the turns for all their results but the last have no reply.
// Nor has the turn of a declined call.
// A turn's `names` are those of the files of its message's images.

import { setUpAttachments, thumbnail } from "./attachments.js";
import { element } from "./dom.js";
import { CHAT } from "./examples.js";
import { currentModel, followModel } from "./models.js";
import { setUpPanel } from "./panel.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { following } from "./scroll.js";
import { numAlternatives, sampling, systemMessage, toolFields } from "./settings.js";
import { keep } from "./store.js";

const DECLINED = "The user declined this call.";
const PLACE = /messages\[\d+\]\.content\[(\d+)\]/; // of a part, in the server's errors

export function setUpChat(panel) {
  const thread = panel.querySelector(".output");
  const form = panel.querySelector("form");
  const { message: draft, "reset-chat": reset, retry, decline } = form.elements;
  const callHint = form.querySelector(".open-call");
  const callText = callHint.querySelector("span");
  const attachments = setUpAttachments(panel);
  let turns = (keep("chat", () => turns) ?? []).map((turn) => ({
    ...turn,
    reply: turn.reply && Reply.restore(turn.reply),
  }));

  /** The calls of the last reply that have no result yet. */
  function openCalls() {
    const last = turns.findLastIndex((turn) => turn.reply);
    return turns[last]?.reply.wholeCalls.slice(turns.length - 1 - last) ?? [];
  }

  const isDrafting = () => Boolean(draft.value || attachments.get().length);

  function typedMessage() {
    const [call] = openCalls();
    const sender = call ? { role: "tool", tool_call_id: call.id } : { role: "user" };
    const images = attachments.get().map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const texts = draft.value ? [{ type: "text", text: draft.value }] : [];
    return { ...sender, content: images.length ? [...images, ...texts] : draft.value };
  }

  function requestFor(earlier, message) {
    const system = systemMessage() ? [{ role: "system", content: systemMessage() }] : [];
    const history = earlier.flatMap((turn) => [turn.message, turn.reply?.message ?? []].flat());
    const body = {
      model: currentModel().name,
      messages: [...system, ...history, message],
      ...toolFields({ mayRequire: message.role === "user" }),
      ...sampling("chat"),
      logprobs: true,
      top_logprobs: numAlternatives(),
    };
    return { mode: "chat", route: "v1/chat/completions", body };
  }

  /** Adds a turn after `earlier`. If nothing comes, the chat is put back as it was. */
  async function answer(earlier, request, names, signal) {
    const [before, nodesBefore] = [turns, [...thread.children]];
    const turn = { message: request.body.messages.at(-1), names, request, reply: new Reply() };
    const view = new ReplyView(turn.reply);
    turns = [...earlier, turn];
    for (const node of nodesBefore.slice(earlier.length)) node.remove();
    thread.append(nodeOf(turn, view));
    showControls();
    scrollTo(0, document.documentElement.scrollHeight);
    try {
      await view.stream(request, signal);
    } catch (failure) {
      const named = failure.message.replace(PLACE, (place, index) => names?.[index] ?? place);
      throw named === failure.message ? failure : new Error(named);
    } finally {
      if (turn.reply.isEmpty) {
        turns = before;
        thread.replaceChildren(...nodesBefore);
      }
      following(thread, showControls); // the form grows when it asks for a call's result
    }
  }

  async function run([request], signal) {
    const [message, count] = [request.body.messages.at(-1), turns.length];
    const [text, images] = [draft.value, attachments.get()];
    const names = images.map((image) => image.name);
    draft.value = "";
    attachments.set([]);
    if (openCalls().length > 1) return addWithoutReply([message], names);
    try {
      await answer(turns, request, names, signal);
    } finally {
      // Nothing came, so the message goes back to be mended or sent again.
      if (turns.length === count) {
        draft.value = `${text}\n${draft.value}`.trimEnd();
        attachments.set([...images, ...attachments.get()]);
      }
    }
  }

  function addWithoutReply(messages, names) {
    const added = messages.map((message) => ({ message, names }));
    turns.push(...added);
    following(thread, () => thread.append(...added.map((turn) => nodeOf(turn))));
    showControls();
  }

  function showControls() {
    const [call, ...others] = openCalls();
    callHint.hidden = !call;
    if (call) callText.textContent = `You are writing the result of ${call.name}.`;
    decline.textContent = others.length ? "Decline the calls" : "Decline the call";
    draft.placeholder = call ? "Write the result" : "Write a message";
    reset.hidden = !turns.length;
    retry.hidden = !turns.at(-1)?.reply;
  }

  const perform = setUpPanel(panel, {
    requests: () => [requestFor(turns, typedMessage())],
    shown: () => (!isDrafting() && turns.at(-1)?.request ? [turns.at(-1).request] : null),
    run,
    whenReady: attachments.whenRead,
    examples: () => CHAT,
    get ifTooLong() {
      const remedy = attachments.get().length ? "attach fewer images" : "shorten the message";
      return `Start a new chat, or ${remedy}.`;
    },
    // A touch keyboard has no Shift+Enter, so there Enter stays a line break.
    sendsOnEnter: !matchMedia("(pointer: coarse)").matches,
  });
  retry.addEventListener("click", ({ detail }) => {
    if (detail > 1) return;
    const [earlier, { message, names }] = [turns.slice(0, -1), turns.at(-1)];
    form.elements.run.focus();
    perform((signal) => answer(earlier, requestFor(earlier, message), names, signal));
  });
  decline.addEventListener("click", () => {
    const refusal = ({ id }) => ({ role: "tool", tool_call_id: id, content: DECLINED });
    addWithoutReply(openCalls().map(refusal));
    draft.focus();
  });
  reset.addEventListener("click", () => {
    turns = [];
    thread.replaceChildren();
    panel.querySelector(".error").textContent = "";
    showControls();
    draft.focus();
  });
  followModel(({ has_chat_template: canChat }) => {
    for (const child of panel.children) child.hidden = (child.id === "no-chat") === canChat;
  });
  const restoredView = ({ reply, request }) => reply && new ReplyView(reply).showEnded(request);
  thread.append(...turns.map((turn) => nodeOf(turn, restoredView(turn))));
  showControls();
}

function nodeOf({ message: { role, content }, names }, view) {
  const isResult = role === "tool";
  const parts = Array.isArray(content) ? content : [{ text: content }];
  const text = parts.flatMap((part) => part.text ?? []).join("\n");
  const images = parts
    .filter((part) => part.image_url)
    .map((part, index) => thumbnail({ name: names[index], url: part.image_url.url }));
  const items = images.map((image) => element("li", {}, image));
  return element(
    "article",
    { class: isResult ? "turn result" : "turn" },
    element("h2", { class: isResult ? "label" : "unseen" }, isResult ? "Tool result" : "You"),
    items.length && element("ul", { class: "images" }, ...items),
    text && element("p", { class: "question", dir: "auto" }, text),
    view && element("h2", { class: "unseen" }, "The model"),
    view?.node,
  );
}
