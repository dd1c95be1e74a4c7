// Builds elements. Strings only ever become text nodes, so no text is read as markup.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

/** Each row is a list of its cells' contents. */
export function table(className, titles, rows) {
  const head = element("tr", {}, ...titles.map((title) => element("th", { scope: "col" }, title)));
  const rowOf = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  const parts = [element("thead", {}, head), element("tbody", {}, ...rows.map(rowOf))];
  return element("table", { class: className }, ...parts);
}

/** Says something to screen readers. */
export function announce(text) {
  document.getElementById("announcer").textContent = text;
}

/** The index that an arrow, Home or End moves to among `count` items; undefined for other keys. */
export function indexAfterKey(event, index, count, forward = 1) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const moves = {
    ArrowRight: index + forward,
    ArrowLeft: index - forward,
    Home: 0,
    End: count - 1,
  };
  return moves[event.key];
}
