// Writes a request as code. The key never gets here: the code reads it from the environment.

const KEY_VARIABLE = "TRUETOKEN_API_KEY";
const NOT_IN_OPENAI_SDK = ["top_k", "min_p", "repetition_penalty"];
const INDENT = "    ";
const MAX_ARGUMENT_CHARS = 30_000; // Linux allows 128 KiB, which one image passes
// For each mode: the Python that prints what the page shows, and whether it needs `math`.
const PROGRAMS = {
  chat: {
    call: (body) => generating("chat.completions", body),
    printing: [
      "choice = reply.choices[0]",
      "print(reply.model)",
      "print(choice.message.tool_calls or choice.message.content)",
      "for entry in choice.logprobs.content:",
      `${INDENT}print(repr(entry.token), entry.logprob)`,
    ],
  },
  completion: {
    call: (body) => generating("completions", body),
    usesMath: true,
    printing: [
      "choice = reply.choices[0]",
      "logprobs = choice.logprobs.token_logprobs",
      "print(reply.model)",
      "print(choice.text)",
      "for token, logprob in zip(choice.logprobs.tokens, logprobs):",
      `${INDENT}print(repr(token), logprob)`,
      'print(f"perplexity of the new tokens {math.exp(-sum(logprobs) / len(logprobs)):.2f}")',
    ],
  },
  measure: {
    call: scoring,
    printing: [
      '[score] = reply["data"]',
      'print(reply["model"])',
      `print(f"perplexity {score['perplexity']:.2f}")`,
      `print(f"bits per byte {score['bits_per_byte']:.3f}")`,
      'for token in sorted(score["tokens"], key=lambda token: token["logprob"])[:5]:',
      `${INDENT}print(f"{token['token']!r} {token['surprisal']:.1f} bits")`,
    ],
  },
  scoring: {
    call: scoring,
    usesMath: true,
    printing: [
      'logprobs = [score["logprob"] for score in reply["data"]]',
      "weights = [math.exp(logprob - max(logprobs)) for logprob in logprobs]",
      'print(reply["model"])',
      'for text, logprob, weight in zip(body["continuations"], logprobs, weights):',
      `${INDENT}print(f"{text!r} share {weight / sum(weights):.1%} logprob {logprob:.3f}")`,
    ],
  },
};

export function curl(requests, { rootUrl, usesKey }) {
  const command = ({ route, body }) => [
    `curl ${shellWord(rootUrl + route)}`,
    "-H 'Content-Type: application/json'",
    ...(usesKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    curlData(JSON.stringify(body, null, 2)),
  ];
  return requests.map((request) => command(request).join(" \\\n  ")).join("\n\n");
}

export function python(requests, { rootUrl, usesKey }) {
  const key = usesKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  const { call, printing, usesMath } = PROGRAMS[requests[0].mode];
  const imports = [usesMath && "import math", usesKey && "import os"].filter(Boolean);
  return [
    ...(imports.length ? [...imports, ""] : []),
    "from openai import OpenAI  # pip install openai",
    "",
    `client = OpenAI(base_url=${literal(`${rootUrl}v1`)}, api_key=${key})`,
    ...requests.flatMap(({ body }) => ["", ...call(body), ...printing]),
  ].join("\n");
}

function generating(method, body) {
  const fields = Object.entries(body);
  const extra = fields.filter(([name]) => NOT_IN_OPENAI_SDK.includes(name));
  const named = fields.filter((field) => !extra.includes(field));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  return [
    `reply = client.${method}.create(`,
    ...named.map(([name, value]) => `${INDENT}${name}=${literal(value, INDENT)},`),
    ")",
  ];
}

function scoring(body) {
  return [
    `body = ${literal(body)}`,
    'reply = client.post("/loglikelihood", body=body, cast_to=object)',
  ];
}

const curlData = (json) =>
  json.length > MAX_ARGUMENT_CHARS ? `-d @- <<'JSON'\n${json}\nJSON` : `-d ${shellWord(json)}`;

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
