// Builds elements. Strings only ever become text nodes, so no text is read as markup.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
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
