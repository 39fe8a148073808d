"use strict";

const inWords = (edit) => `${edit.description} (${edit.episodes})`;

// The latest edits, newest first. `open` is told the first episode of one that is clicked.
function showHistory({ edits, earlier, undo, redo }, open) {
  for (const [id, verb, edit] of [["undo", "Undo", undo], ["redo", "Redo", redo]]) {
    Object.assign(byId(id), { disabled: !edit, title: edit ? `${verb}: ${inWords(edit)}` : "" });
  }
  const list = byId("edits");
  list.replaceChildren();
  for (const edit of edits.toReversed()) {
    const entry = add(add(list, "li", { class: edit.in_force ? "" : "undone" }), "button");
    add(entry, "b", {}, edit.description);
    add(entry, "span", {}, edit.episodes);
    add(entry, "span", { class: "dim" }, [timeOf(edit), edit.in_force ? "" : "undone"].filter(Boolean).join(" · "));
    entry.onclick = () => open(edit.first);
  }
  if (earlier) add(list, "li", { class: "dim" }, `and ${plural(earlier, "earlier edit")}`);
  if (!edits.length) add(list, "li", { class: "dim" }, "Nothing has been edited.");
}

function timeOf(edit) {
  if (!edit.time) return "";
  const time = new Date(1000 * edit.time);
  const isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium", timeStyle: "short" });
}
