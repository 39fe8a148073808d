"use strict";

const STATUS_FILTERS = {
  all: () => true,
  kept: (row) => !row.dropped,
  success: (row) => statusOf(row) === "success",
  failure: (row) => statusOf(row) === "failure",
  unjudged: (row) => statusOf(row) === "unjudged",
  interventions: (row) => row.interventions > 0,
  edited: (row) => row.edited,
  dropped: (row) => row.dropped,
};

// Which episodes are listed, and in what order. `changed` is called when the user changes either.
class Filters {
  #state = { search: "", only: "all", flag: "", sort: "number", direction: 1, measure: "" };

  constructor(saved, changed) {
    Object.assign(this.#state, saved);
    const set = (values) => {
      Object.assign(this.#state, values);
      this.#showState();
      changed("sort" in values);
    };
    byId("search").value = this.#state.search;
    byId("only").value = this.#state.only;
    byId("search").oninput = () => set({ search: byId("search").value });
    byId("only").onchange = () => set({ only: byId("only").value });
    byId("measure").onchange = () => set({ measure: byId("measure").value, sort: "measure", direction: -1 });
    for (const flag of ["flagged", ...FLAGS, "unflagged"]) {
      const chip = add(byId("flags"), "button", { "data-flag": flag, hidden: "" }, flag);
      add(chip, "b");
      chip.onclick = () => set({ flag: flag === this.#state.flag ? "" : flag });
    }
    for (const button of document.querySelectorAll("[data-sort]")) {
      const sort = button.dataset.sort;
      const firstDirection = sort === "flags" || sort === "measure" ? -1 : 1;
      button.onclick = () => set({ sort, direction: sort === this.#state.sort ? -this.#state.direction : firstDirection });
    }
    this.#showState();
  }

  get state() {
    return { ...this.#state };
  }

  offerMeasures(names) {
    const select = byId("measure");
    if ([...select.options].map((option) => option.value).join() === names.join()) return;
    select.replaceChildren();
    for (const name of names) add(select, "option", { value: name }, name === "interventions" ? "Intervened" : capitalised(name));
    if (!names.includes(this.#state.measure)) this.#state.measure = names[0];
    select.value = this.#state.measure;
  }

  // Returns a test of a row. On the way, each flag's button learns how many of `rows` it would list.
  matcher(rows) {
    const words = this.#state.search.trim().toLowerCase();
    const hasStatus = STATUS_FILTERS[this.#state.only];
    const hasWords = (row) => !words || String(row.number) === words || row.task.toLowerCase().includes(words);
    const counts = Object.fromEntries(["flagged", "unflagged", ...FLAGS].map((flag) => [flag, 0]));
    for (const row of rows) {
      if (!hasStatus(row) || !hasWords(row)) continue;
      counts[row.flags.length ? "flagged" : "unflagged"] += 1;
      for (const flag of row.flags) counts[flag] += 1;
    }
    this.#showCounts(counts);
    return (row) => hasStatus(row) && hasWords(row) && this.#hasFlag(row);
  }

  rankOf(row) {
    const { sort, measure } = this.#state;
    if (sort === "outcome") return statusOf(row);
    if (sort === "flags") return `${row.flags.length} ${row.flags}`;
    const value = sort === "measure" ? measureOf(row, measure) : row[sort];
    return Number.isNaN(value) ? Infinity * this.#state.direction : value; // missing values come last
  }

  #hasFlag(row) {
    const flag = this.#state.flag;
    if (flag === "flagged") return row.flags.length > 0;
    if (flag === "unflagged") return row.flags.length === 0;
    return !flag || row.flags.includes(flag);
  }

  #showCounts(counts) {
    for (const chip of byId("flags").children) {
      const flag = chip.dataset.flag;
      const isUseful = flag === "flagged" || (counts[flag] > 0 && counts.flagged > 0);
      chip.hidden = !isUseful && flag !== this.#state.flag;
      chip.classList.toggle("none", flag === "unflagged" || !counts[flag]);
      chip.lastChild.textContent = grouped(counts[flag]);
    }
  }

  #showState() {
    const { flag, sort, direction } = this.#state;
    for (const chip of byId("flags").children) chip.setAttribute("aria-pressed", chip.dataset.flag === flag);
    for (const button of document.querySelectorAll("[data-sort]")) {
      if (button.dataset.sort !== sort) button.parentNode.removeAttribute("aria-sort");
      else button.parentNode.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    }
  }
}
