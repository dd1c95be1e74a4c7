// Scrolls the page as its content grows.

const FOLLOW_WITHIN_PX = 80;

/** Keeps the end of the page in view through a change, unless the reader has scrolled away. */
export function following(node, change) {
  const page = document.documentElement;
  const isAtEnd = page.scrollHeight - scrollY - innerHeight < FOLLOW_WITHIN_PX;
  change();
  const isOnShow = node.offsetParent !== null;
  if (isAtEnd && isOnShow) scrollTo(0, page.scrollHeight);
}
