// Talks to the server. The API key lives here, in memory, and nowhere else.

import { askForKey } from "./key-dialog.js";

const BROKEN = "The connection broke before the reply was complete.";
let key = null;

export const usesKey = () => key !== null;

/** Relative to the page, so that a proxy may serve it under any path. */
export const urlOf = (route) => new URL(route, document.baseURI).href;

export async function fetchJson(route, body, signal) {
  const response = await send(route, body, signal);
  return response.json().catch(() => Promise.reject(new Error(BROKEN)));
}

/** Yields the chunks of a streamed reply, and throws if it fails or breaks off. */
export async function* fetchChunks(route, body, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const response = await send(route, { ...body, stream: true, stream_options: options }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(BROKEN);
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function send(route, body, signal) {
  for (;;) {
    const headers = usesKey() ? { Authorization: `Bearer ${key}` } : {};
    if (body) headers["Content-Type"] = "application/json";
    const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
    const response = await fetch(urlOf(route), request).catch(() => {
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await errorOf(response);
    key = await askForKey({ wasRefused: usesKey() });
    if (!usesKey()) throw new Error("This server needs an API key.");
  }
}

/** A proxy's error page is not JSON. */
async function errorOf(response) {
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  return Object.assign(new Error(message), { code: body?.error?.code });
}
