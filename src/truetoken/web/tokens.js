// Reads the API's logprobs as tokens, and joins tokens into pieces of whole characters.
//
// token: { text, bytes, logprob, rank?, alternatives: [{ text, logprob }] }
// piece: { tokens, text, logprob, start }, where `start` is its offset in the whole text.
// The pieces of a measured text also have their `surprisal`, in bits.

const ESCAPED = /^bytes:((?:\\x[0-9a-f]{2})+)$/;
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

const spelling = (token) => token.replace(ESCAPED, "$1");
const totalOf = (tokens) => tokens.reduce((sum, { logprob }) => sum + logprob, 0);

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

/** From a completion's parallel arrays. */
export function fromArrays(logprobs) {
  return logprobs.tokens.map((token, i) => ({
    text: spelling(token),
    bytes: bytesOf(token),
    logprob: logprobs.token_logprobs[i],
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
    pieces.push({
      tokens,
      text: decoder.decode(Uint8Array.from(tokens.flatMap(({ bytes }) => bytes))),
      logprob: totalOf(tokens),
      start: previous ? previous.start + previous.text.length : 0,
    });
  }
  return pieces;
}

/**
 * The pieces of a scored `text`, cut at its entries' offsets. They spell the user's own text, even
 * where the tokenizer adds a space or normalises a character.
 */
export function piecesOfText(text, entries) {
  const offsets = [0]; // the server counts code points, and JavaScript counts UTF-16 units
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  const groups = [];
  fromEntries(entries).forEach((token, i) => {
    const [start, end] = [offsets[entries[i].start], offsets[entries[i].end]];
    const surprisal = entries[i].surprisal ?? Infinity; // JSON has null for infinity
    const last = groups.at(-1);
    // A token that shares a character with its neighbour, or has none, cannot be shown alone.
    if (last && (start < last.end || end <= last.end || last.start === last.end)) {
      last.tokens.push(token);
      last.surprisal += surprisal;
      last.end = Math.max(last.end, end);
    } else groups.push({ tokens: [token], surprisal, start: last?.end ?? start, end });
  });
  return groups.map(({ tokens, surprisal, start, end }) => ({
    tokens,
    surprisal,
    text: text.slice(start, end),
    logprob: totalOf(tokens),
    start,
  }));
}

/** A token's text with its white space and control characters made visible. */
export function visible(text) {
  const marks = { " ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍" };
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/[\p{Z}\p{Cc}\p{Cf}]/gu, (found) => marks[found] ?? escaped(found)) || "∅";
}
