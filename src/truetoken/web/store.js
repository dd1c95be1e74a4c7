// Keeps the page's state through a reload or a step back. It stays in this tab, and holds no key.

const sources = new Map();
// Scores are nearly all of the size, so they are the first to go if the storage is full.
const withoutScores = (name, value) => (name === "pieces" ? [] : value);
// One photograph may be larger than the storage, and the rest of the chat should outlive it.
const LOST_IMAGE = { type: "text", text: "[image left out: too large to keep through a reload]" };
const withoutImages = (name, value) => (value?.type === "image_url" ? LOST_IMAGE : value);
const withoutBoth = (name, value) => withoutImages(name, withoutScores(name, value));

/** Returns what `current()` gave when the page was last left, or undefined. */
export function keep(name, current) {
  const key = `truetoken.2.${location.pathname}.${name}`; // the number is the format's version
  sources.set(key, current);
  try {
    return JSON.parse(sessionStorage.getItem(key)) ?? undefined;
  } catch {
    return undefined; // the browser allows no storage
  }
}

/** Keeps what is typed or ticked in a form. */
export function keepFields(name, form) {
  const fields = [...form.querySelectorAll("input[name], textarea[name]")];
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  const values = () => Object.fromEntries(fields.map((f) => [f.name, f[property(f)]]));
  const saved = keep(name, values) ?? {};
  for (const field of fields) field[property(field)] = saved[field.name] ?? field[property(field)];
}

function save() {
  for (const [key, current] of sources) {
    for (const replacer of [undefined, withoutScores, withoutImages, withoutBoth]) {
      try {
        sessionStorage.removeItem(key); // an older value must not outlive one that does not fit
        sessionStorage.setItem(key, JSON.stringify(current(), replacer));
        break;
      } catch {
        // Full, or not allowed. The page works without it.
      }
    }
  }
}

addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => document.hidden && save());
