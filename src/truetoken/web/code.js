// Writes a request as code. The key never gets here: the code reads it from the environment.

const KEY_VARIABLE = "TRUETOKEN_API_KEY";
const NOT_IN_OPENAI_SDK = ["top_k", "min_p", "repetition_penalty"];
const SDK_CALLS = {
  "v1/chat/completions": { method: "chat.completions", text: "message.content" },
  "v1/completions": { method: "completions", text: "text" },
};
const INDENT = "    ";

export function curl({ route, body }, { rootUrl, usesKey }) {
  return [
    `curl ${shellWord(rootUrl + route)}`,
    "-H 'Content-Type: application/json'",
    ...(usesKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${shellWord(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

export function python(request, server) {
  const lines = request.route in SDK_CALLS ? withSdk(request, server) : withHttpx(request, server);
  return [...(server.usesKey ? ["import os", ""] : []), ...lines].join("\n");
}

function withSdk({ route, body }, { rootUrl, usesKey }) {
  const { method, text } = SDK_CALLS[route];
  const fields = Object.entries(body);
  const extra = fields.filter(([name]) => NOT_IN_OPENAI_SDK.includes(name));
  const named = fields.filter((field) => !extra.includes(field));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  const key = usesKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  return [
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(`${rootUrl}v1`)}, api_key=${key})`,
    `reply = client.${method}.create(`,
    ...named.map(([name, value]) => `${INDENT}${name}=${literal(value, INDENT)},`),
    ")",
    `print(reply.choices[0].${text})`,
  ];
}

function withHttpx({ route, body }, { rootUrl, usesKey }) {
  const headers = `headers={"Authorization": "Bearer " + os.environ["${KEY_VARIABLE}"]},`;
  return [
    "import httpx",
    "",
    "reply = httpx.post(",
    `${INDENT}${literal(rootUrl + route)},`,
    ...(usesKey ? [INDENT + headers] : []),
    `${INDENT}json=${literal(body, INDENT)},`,
    `${INDENT}timeout=None,`,
    ")",
    'for score in reply.raise_for_status().json()["data"]:',
    `${INDENT}print(score["index"], score["logprob"])`,
  ];
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A Python literal. JSON.stringify writes strings and numbers in a form that Python shares. */
function literal(value, indent = "") {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = indent + INDENT;
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(
    ([name, item]) => (isList ? "" : `${literal(name)}: `) + literal(item, inner),
  );
  const [open, close] = isList ? "[]" : "{}";
  const oneLine = open + items.join(", ") + close;
  if (oneLine.length <= 72 && !oneLine.includes("\n")) return oneLine;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
