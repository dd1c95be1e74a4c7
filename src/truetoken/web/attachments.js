// The images that go with the next message, by paste, by drop or from the file picker.
// An image is its file's `name`, and its bytes as a data `url`.

import { announce, element } from "./dom.js";
import { currentModel, followModel } from "./models.js";

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });

/** Returns the functions that get and set the images, and one that waits for those being read. */
export function setUpAttachments(panel) {
  const form = panel.querySelector("form");
  const { message: draft, attach } = form.elements;
  const [list, picker] = [form.querySelector(".images"), form.querySelector("[type=file]")];
  const error = form.querySelector(".error");
  let images = [];
  let reading = Promise.resolve();

  function set(chosen) {
    images = chosen;
    list.replaceChildren(...images.map(itemOf));
    draft.required = !images.length;
  }

  function itemOf(image) {
    const remove = element("button", { type: "button", "aria-label": `Remove ${image.name}` }, "×");
    remove.addEventListener("click", () => {
      set(images.filter((other) => other !== image));
      announce(`Removed ${image.name}`);
      draft.focus();
    });
    return element("li", {}, thumbnail(image), remove);
  }

  /** If not, the page says why. */
  function mayAttach() {
    error.textContent = refusalOf(currentModel());
    return !error.textContent;
  }

  function add(files) {
    if (!mayAttach()) return;
    for (const file of files) {
      reading = reading
        .then(() => read(file))
        .then((image) => {
          set([...images, image]);
          announce(`Attached ${image.name}`);
        })
        .catch((failure) => error.append(`${failure.message}\n`));
    }
    draft.focus();
  }

  attach.addEventListener("click", () => mayAttach() && picker.click());
  picker.addEventListener("change", () => {
    add([...picker.files]);
    picker.value = ""; // so that the same file can be chosen again
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text beside the text itself.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (panel.hidden || isText || !files.length) return;
    event.preventDefault();
    add([...files]);
  });
  // On the whole page, since a browser leaves it for a file that is dropped anywhere else.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (panel.hidden || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", type === "dragover");
      if (type === "drop") add([...event.dataTransfer.files]);
    });
  }
  followModel((model) => {
    attach.setAttribute("aria-disabled", !model.takes_images);
    attach.title = refusalOf(model) || "Attach images, or paste or drop them";
  });
  return { get: () => images, set, whenRead: () => reading };
}

const refusalOf = ({ name, takes_images }) =>
  takes_images ? "" : `${name} reads only text, so no image can be attached.`;

function read(file) {
  const name = file.name || "Pasted image";
  // A file of no known type is left to the server, which goes by its bytes.
  if (file.type && !file.type.startsWith("image/")) throw new Error(`${name} is not an image.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve({ name, url: reader.result }));
    reader.addEventListener("error", () => reject(new Error(`${name} cannot be read.`)));
    reader.readAsDataURL(file);
  });
}
