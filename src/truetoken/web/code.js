// Writes a request as code. The key never gets here: the code reads it from the environment.

const KEY_VARIABLE = "TRUETOKEN_API_KEY";
const NOT_IN_OPENAI_SDK = ["top_k", "min_p", "repetition_penalty"];
const INDENT = "    ";
const SDK_CALLS = {
  "v1/chat/completions": {
    method: "chat.completions",
    printing: [
      "choice = reply.choices[0]",
      "print(choice.message.tool_calls or choice.message.content)",
      "for entry in choice.logprobs.content:",
      `${INDENT}print(repr(entry.token), entry.logprob)`,
    ],
  },
  "v1/completions": {
    method: "completions",
    printing: [
      "choice = reply.choices[0]",
      "print(choice.text)",
      "for token, logprob in zip(choice.logprobs.tokens, choice.logprobs.token_logprobs):",
      `${INDENT}print(repr(token), logprob)`,
    ],
  },
};

export function curl(requests, { rootUrl, usesKey }) {
  const command = ({ route, body }) => [
    `curl ${shellWord(rootUrl + route)}`,
    "-H 'Content-Type: application/json'",
    ...(usesKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    `-d ${shellWord(JSON.stringify(body, null, 2))}`,
  ];
  return requests.map((request) => command(request).join(" \\\n  ")).join("\n\n");
}

export function python(requests, { rootUrl, usesKey }) {
  const key = usesKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  const call = (request) => (request.route in SDK_CALLS ? generating(request) : scoring(request));
  return [
    ...(usesKey ? ["import os", ""] : []),
    "from openai import OpenAI  # pip install openai",
    "",
    `client = OpenAI(base_url=${literal(`${rootUrl}v1`)}, api_key=${key})`,
    ...requests.flatMap((request) => ["", ...call(request)]),
  ].join("\n");
}

function generating({ route, body }) {
  const { method, printing } = SDK_CALLS[route];
  const fields = Object.entries(body);
  const extra = fields.filter(([name]) => NOT_IN_OPENAI_SDK.includes(name));
  const named = fields.filter((field) => !extra.includes(field));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  return [
    `reply = client.${method}.create(`,
    ...named.map(([name, value]) => `${INDENT}${name}=${literal(value, INDENT)},`),
    ")",
    ...printing,
  ];
}

function scoring({ body }) {
  return [
    `body = ${literal(body)}`,
    'for score in client.post("/loglikelihood", body=body, cast_to=object)["data"]:',
    `${INDENT}print(repr(body["continuations"][score["index"]]), score["logprob"])`,
  ];
}

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** A Python literal. JSON.stringify writes strings and numbers in a form that Python shares. */
function literal(value, indent = "") {
  if (value === null) return "None";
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
