// Asks for the API key.

const dialog = document.getElementById("key-dialog");
const form = dialog.querySelector("form");

form.elements.cancel.addEventListener("click", () => dialog.close());

let asking = null; // requests that are refused together share one question

/** Resolves to the key, or to null if the user declines. */
export function askForKey(options) {
  asking ??= ask(options).finally(() => (asking = null));
  return asking;
}

async function ask({ wasRefused }) {
  form.reset();
  form.querySelector(".error").textContent = wasRefused ? "The server refused that key." : "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "connect" ? form.elements.key.value.trim() : null;
}
