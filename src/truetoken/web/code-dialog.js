// Copies a request as code, and shows what it copied.

import { urlOf, usesKey } from "./api.js";
import { curl, python } from "./code.js";

const WRITERS = { curl, python };
const dialog = document.getElementById("code-dialog");
const listing = dialog.querySelector("pre");
const status = dialog.querySelector("[role=status]");
const buttonFor = (name) => dialog.querySelector(`[name=${name}]`);
let requests = [];
let lastLanguage = "python"; // it prints the page's figures, where curl prints only the reply

for (const name of Object.keys(WRITERS))
  buttonFor(name).addEventListener("click", () => copy(name));
buttonFor("close").addEventListener("click", () => dialog.close());

/** `isShown` says that the page shows their result. */
export function showCode(chosen, { isShown }) {
  requests = chosen;
  dialog.querySelector("h2").textContent = `This ${isShown ? "result" : "request"} as code`;
  dialog.showModal();
  buttonFor(lastLanguage).focus();
  copy(lastLanguage);
}

async function copy(language) {
  lastLanguage = language;
  listing.textContent = WRITERS[language](requests, { rootUrl: urlOf("."), usesKey: usesKey() });
  for (const name of Object.keys(WRITERS))
    buttonFor(name).setAttribute("aria-current", name === language);
  status.textContent = "";
  try {
    await navigator.clipboard.writeText(listing.textContent);
    status.textContent = "Copied";
  } catch {
    // Browsers offer no clipboard API over plain HTTP, except on loopback.
    getSelection().selectAllChildren(listing);
    status.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it by hand";
  }
}
