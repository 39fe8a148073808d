"use strict";

const BETWEEN_REASONS = new RegExp(`; (?=(?:${FLAGS.join("|")}): )`);

// What is selected, in words, and the controls that edit it.
//
// Each control reads the selection at the moment that it is used, and none waits for the server to learn it. Those
// that need a step are off until the open episode's own steps have arrived.
class SelectionView {
  #typed = new Set(); // the boxes that hold something unsaved
  #selection = new Set();

  constructor(list, player, edit) {
    Object.assign(this, { list, player, edit });
    this.#onPress("success", () => this.#change({ success: true }, "marked as a success"));
    this.#onPress("failure", () => this.#change({ success: false }, "marked as a failure"));
    this.#onPress("drop", (event) => this.#dropOrRestore(event.detail > 0));
    this.#onPress("reset", () => this.#change({ reset: true }, "reset to what was recorded"));
    this.#onPress("trim-idle", () => this.#change({ trim_idle: true }, "trimmed of idle steps"));
    this.#onPress("from-here", () => this.#change({ keep: [player.step, null] }, `now starting at step ${player.step}`));
    this.#onPress("to-here", () => this.#change({ keep: [null, player.step + 1] }, `now ending at step ${player.step}`));
    this.#onPress("success-here", () => this.#change({ success_at: player.step }, `a success at step ${player.step}`));
    this.#onSubmit("trim-form", () => {
      const start = +byId("keep-start").value;
      const last = +byId("keep-last").value;
      this.#change({ keep: [start, last + 1] }, `trimmed to steps ${start} to ${last}`);
    });
    this.#onSubmit("task-form", () => {
      const task = byId("task").value.trim();
      this.#change({ task }, task ? "given the new task" : "left without a task");
    });
  }

  get hasTypedTask() {
    return this.#typed.has(byId("task"));
  }

  show({ refusal, isFile }) {
    const { selected, current } = this.list;
    const isSame = selected.size === this.#selection.size && [...selected].every((row) => this.#selection.has(row));
    if (!isSame) this.#typed.clear();
    this.#selection = selected;
    const isEditable = !refusal && !isFile;
    for (const node of document.querySelectorAll(".edits")) node.hidden = !isEditable;
    setText("refusal", `This dataset cannot be edited here: ${refusal}.`).hidden = !refusal;
    byId("episode").hidden = !current;
    byId("nothing").hidden = Boolean(current);
    if (!current) return;
    this.#describe(current, [...selected]);
    setText("task-text", `Task: ${current.task}`).hidden = isEditable || !current.task;
    this.#showControls([...selected]);
  }

  // The second click of a double click is ignored, unless a key was pressed in between.
  #onPress(id, action) {
    let isRepeat = false;
    addEventListener("keydown", () => (isRepeat = false), true);
    byId(id).onclick = (event) => {
      if (event.detail < 2 || !isRepeat) action(event);
      isRepeat = event.detail > 0;
    };
  }

  #onSubmit(id, action) {
    const form = byId(id);
    form.oninput = (event) => this.#typed.add(event.target);
    form.onsubmit = (event) => {
      event.preventDefault();
      document.activeElement.blur();
      for (const box of form.elements) this.#typed.delete(box);
      action();
    };
  }

  #change(changes, done) {
    this.edit([...this.list.selected], () => ({ changes, done }));
  }

  // A click does what the button says. The key toggles what the edits before it will have left.
  #dropOrRestore(isClick) {
    const rows = [...this.list.selected];
    const toggle = () => {
      const drop = !rows.every((row) => row.dropped);
      return { changes: { drop }, done: drop ? "dropped" : "restored" };
    };
    const asShown = toggle();
    this.edit(rows, isClick ? () => asShown : toggle);
  }

  #describe(row, rows) {
    const details = this.player.details;
    const isOne = rows.length === 1;
    const steps = rows.reduce((sum, each) => sum + each.steps, 0);
    const duration = details?.fps ? `, ${(steps / details.fps).toFixed(1)} s` : "";
    setText("title", isOne ? `Episode ${row.number}` : plural(rows.length, "episode"));
    Object.assign(setText("outcome", statusOf(row)), { className: `end ${statusOf(row)}`, hidden: !isOne });
    setText("facts", plural(steps, "step") + (isOne ? duration : ` · showing episode ${row.number}`));
    byId("why").hidden = !row.flags.length;
    byId("why").replaceChildren();
    for (const reason of row.why.split(BETWEEN_REASONS)) {
      const [flag] = reason.split(": ", 1);
      const line = add(byId("why"), "span");
      add(line, "span", { class: "flag" }, flag);
      add(line, "span", {}, reason.slice(flag.length + 2));
    }
    setText("note", details?.note ?? "").hidden = !details?.note;
    byId("measures").replaceChildren();
    add(add(byId("measures"), "span", {}, "end"), "b", {}, row.terminated ? "terminated" : "truncated");
    for (const name of ["return", "interventions", ...this.list.table.measures]) {
      if (!Number.isFinite(row[name])) continue;
      add(add(byId("measures"), "span", {}, name.replaceAll("_", " ")), "b", {}, measureText(row, name));
    }
  }

  #showControls(rows) {
    const areDropped = rows.every((row) => row.dropped);
    byId("success").setAttribute("aria-pressed", rows.every((row) => row.outcome === "success"));
    byId("failure").setAttribute("aria-pressed", rows.every((row) => row.outcome === "failure"));
    byId("drop").setAttribute("aria-pressed", areDropped);
    byId("drop").firstChild.data = areDropped ? "Restore" : "Drop";

    const haveOneTask = rows.every((row) => row.task === rows[0].task);
    byId("task").placeholder = haveOneTask ? "None" : "Several";
    this.#fill("task", { value: haveOneTask ? rows[0].task : "" });
    const details = rows.length === 1 ? this.player.details : null;
    for (const control of byId("trim-form").elements) control.disabled = !details && control.id !== "trim-idle";
    const limits = details ? { min: details.first, max: details.first + details.length - 1 } : {};
    this.#fill("keep-start", { ...limits, value: details ? details.keep[0] : "" });
    this.#fill("keep-last", { ...limits, value: details ? details.keep[1] - 1 : "" });
  }

  #fill(id, properties) {
    if (!this.#typed.has(byId(id))) Object.assign(byId(id), properties);
  }
}
