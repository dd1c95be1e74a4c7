// Switches between the modes. The address's fragment names the one on show.

import { indexAfterKey } from "./dom.js";

export function setUpTabs(list, defaultMode, onShow) {
  const tabs = [...list.children];
  const modes = tabs.map((tab) => tab.getAttribute("aria-controls"));

  function show(mode) {
    tabs.forEach((tab, i) => {
      const isShown = modes[i] === mode;
      tab.setAttribute("aria-selected", isShown);
      tab.tabIndex = isShown ? 0 : -1;
      document.getElementById(modes[i]).hidden = !isShown;
    });
    onShow(mode);
  }

  function select(index) {
    history.replaceState(null, "", `#${modes[index]}`);
    show(modes[index]);
    tabs[index].focus();
  }

  const followAddress = () =>
    show(modes.find((mode) => `#${mode}` === location.hash) ?? defaultMode);

  tabs.forEach((tab, i) => {
    tab.addEventListener("click", () => select(i));
    tab.addEventListener("keydown", (event) => {
      const index = indexAfterKey(event, i, tabs.length);
      if (index === undefined) return;
      event.preventDefault();
      select((index + tabs.length) % tabs.length);
    });
  });
  addEventListener("hashchange", followAddress);
  followAddress();
  list.hidden = false;
}
