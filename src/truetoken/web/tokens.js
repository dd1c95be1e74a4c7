// Reads the API's logprobs as tokens, and joins tokens into pieces of whole characters.
//
// token: { text, bytes, logprob, rank?, inPrompt?, alternatives: [{ text, logprob }] }
// piece: { tokens, text, logprob, start }, where `start` counts from the first piece's text.
// A logprob is null where nothing came before the token.

const ESCAPED = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

const spelling = (token) => token.replace(ESCAPED, "$1");

/** From the entries of a chat reply or of a score. */
export function fromEntries(entries) {
  return entries.map(({ token, bytes, logprob, rank, top_logprobs: top }) => ({
    text: spelling(token),
    bytes,
    logprob,
    rank,
    alternatives: (top ?? []).map((other) => ({
      text: spelling(other.token),
      logprob: other.logprob,
    })),
  }));
}

/** From a completion's parallel arrays, whose text begins with `numEchoed` prompt characters. */
export function fromArrays(logprobs, numEchoed) {
  return logprobs.tokens.map((token, i) => ({
    text: spelling(token),
    bytes: bytesOf(token),
    logprob: logprobs.token_logprobs[i],
    inPrompt: logprobs.text_offset[i] < numEchoed,
    alternatives: Object.entries(logprobs.top_logprobs[i] ?? {})
      .map(([other, logprob]) => ({ text: spelling(other), logprob }))
      .sort((a, b) => b.logprob - a.logprob),
  }));
}

function bytesOf(token) {
  if (!ESCAPED.test(token)) return [...encoder.encode(token)];
  const [, ...pairs] = token.split("\\x");
  return pairs.map((pair) => parseInt(pair, 16));
}

/** Adds tokens to `pieces`. One that goes on with a character joins the piece that began it. */
export function appendTokens(pieces, newTokens) {
  for (const token of newTokens) {
    const goesOn = (token.bytes[0] & 0xc0) === 0x80 && pieces.at(-1)?.text.endsWith("\ufffd");
    const tokens = goesOn ? [...pieces.pop().tokens, token] : [token];
    const previous = pieces.at(-1);
    const isScored = tokens.every(({ logprob }) => logprob !== null);
    pieces.push({
      tokens,
      text: decoder.decode(Uint8Array.from(tokens.flatMap(({ bytes }) => bytes))),
      logprob: isScored ? tokens.reduce((sum, { logprob }) => sum + logprob, 0) : null,
      start: previous ? previous.start + previous.text.length : 0,
    });
  }
  return pieces;
}

/** A token's text with its white space made visible. */
export function visible(text) {
  const marks = { " ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍" };
  return text.replace(/[ \n\t\r]/g, (space) => marks[space]) || "∅";
}
