"use strict";

const PAGE_ROWS = 10;

// The keys mean the same wherever the focus is, but for a box that is typed in.
function listenToKeys(list, player, view, retrace) {
  const press = (id) => () => byId(id).checkVisibility() && byId(id).click();
  const advance = (rows) => (event) => list.advance(rows, event.shiftKey);
  const nudge = (steps) => (event) => player.nudge(event.shiftKey ? 10 * steps : steps);
  const undoOrRedo = (event) => retrace(event.shiftKey ? "redo" : "undo");
  const repeating = {
    arrowdown: advance(1),
    arrowup: advance(-1),
    pagedown: advance(PAGE_ROWS),
    pageup: advance(-PAGE_ROWS),
    end: advance(Infinity),
    home: advance(-Infinity),
    arrowright: nudge(1),
    arrowleft: nudge(-1),
  };
  const plain = {
    ...repeating,
    " ": () => player.togglePlaying(),
    escape: () => list.selectOne(),
    a: () => list.selectAll(),
    y: press("success"),
    n: press("failure"),
    d: press("drop"),
    r: press("reset"),
    t: press("trim-idle"),
    s: press("success-here"),
    "[": press("from-here"),
    "]": press("to-here"),
    z: undoOrRedo,
    h: press("history-toggle"),
    "/": () => byId("search").select(),
  };
  const withControl = { a: plain.a, z: undoOrRedo, y: () => retrace("redo") };

  function leavesBox(event, key) {
    if (event.isComposing) return false;
    if (key === "escape" || (key === "enter" && event.target.id === "search")) return true;
    return (key === "arrowdown" || key === "arrowup") && !(event.target.id === "task" && view.hasTypedTask);
  }

  function onKey(event) {
    const key = event.key.toLowerCase();
    if (byId("episodes").hidden) return;
    if (event.target.matches?.("input:not([type=checkbox], [type=range])")) {
      if (!leavesBox(event, key)) return;
      event.preventDefault();
      event.target.blur();
      if (!(key in repeating)) return;
    }
    const isBracket = key === "[" || key === "]"; // on many layouts it takes AltGr or Option
    if (event.altKey && !isBracket) return;
    const hasControl = event.metaKey || (event.ctrlKey && !event.altKey);
    const action = (hasControl ? withControl : plain)[key];
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || key in repeating) action(event);
  }

  addEventListener("keydown", onKey, true);
  // A control that kept the focus after a click would take the next Enter, or a menu the next letter.
  addEventListener("click", (event) => event.detail && event.target.closest("button, [type=checkbox]")?.blur());
  addEventListener("change", (event) => event.target.matches("select") && event.target.blur());
}
