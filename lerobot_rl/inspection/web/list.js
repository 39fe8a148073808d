"use strict";

const ROW_HEIGHT = 34; // pixels, as in review.css
const SPARE_ROWS = 12;

let reportsSuccess = false; // where no episode is a success, a terminal step is no sign of failure

function endOf(episode) {
  if (episode.dropped) return "dropped";
  if (episode.success) return "success";
  if (episode.marked_failure || (episode.terminated && reportsSuccess)) return "failure";
  return episode.terminated ? "terminated" : "truncated";
}

const takeoverOf = (episode) => (episode.steps ? episode.takeover_steps / episode.steps : 0);
const SORT_KEYS = { end: endOf, takeover: takeoverOf, task: (episode) => String(episode.task ?? "") };
const FILTERS = {
  all: () => true,
  success: (episode) => episode.success && !episode.dropped,
  failure: (episode) => !episode.success && !episode.dropped,
  takeover: (episode) => episode.takeover_steps > 0,
  edited: (episode) => episode.edited,
  dropped: (episode) => episode.dropped,
};

// Only the rows in view are in the document, so its size does not grow with the dataset.
class EpisodeList {
  episodes = [];
  shown = [];
  selected = null;
  #sort = { key: "number", direction: 1 };

  constructor(choose) {
    this.choose = choose;
    byId("list").onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(byId("list"));
    byId("search").oninput = byId("only").onchange = () => this.#rearrange();
    for (const button of document.querySelectorAll("[data-sort]")) {
      button.onclick = () => {
        const key = button.dataset.sort;
        this.#sort = { key, direction: key === this.#sort.key ? -this.#sort.direction : 1 };
        this.#rearrange();
      };
    }
  }

  find(number) {
    return this.episodes.find((episode) => episode.number === number);
  }

  update(episodes = this.episodes) {
    const words = byId("search").value.trim().toLowerCase();
    const matches = ({ number, task }) => String(number) === words || String(task ?? "").toLowerCase().includes(words);
    const { key, direction } = this.#sort;
    const valueOf = SORT_KEYS[key] ?? ((episode) => episode[key] ?? -Infinity);
    this.episodes = episodes;
    reportsSuccess = episodes.some((episode) => episode.success);
    this.shown = episodes.filter(FILTERS[byId("only").value]).filter(matches);
    this.shown.sort((a, b) => direction * (valueOf(a) < valueOf(b) ? -1 : +(valueOf(a) > valueOf(b))));
    for (const button of document.querySelectorAll("[data-sort]")) {
      if (button.dataset.sort === key) button.parentNode.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      else button.parentNode.removeAttribute("aria-sort");
    }
    setText("shown", `${this.shown.length.toLocaleString("en")} of ${plural(episodes.length, "episode")}`);
    this.draw();
  }

  // Chooses the episode that is so many rows below the selected one, and scrolls to it.
  advance(rows) {
    const place = this.shown.findIndex((episode) => episode.number === this.selected) + rows;
    if (!this.shown[place]) return;
    const list = byId("list");
    const lowest = (place + 2) * ROW_HEIGHT - list.clientHeight;
    list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), place * ROW_HEIGHT);
    this.choose(this.shown[place].number);
  }

  draw() {
    const [list, body] = [byId("list"), byId("rows")];
    const inView = Math.ceil(list.clientHeight / ROW_HEIGHT);
    const top = Math.min(Math.floor(list.scrollTop / ROW_HEIGHT), Math.max(this.shown.length - inView, 0));
    const first = Math.max(top - SPARE_ROWS, 0);
    const rows = this.shown.slice(first, top + inView + SPARE_ROWS);
    const fresh = document.createDocumentFragment();
    add(fresh, "tr", { style: `height: ${first * ROW_HEIGHT}px` });
    for (const episode of rows) this.#addRow(fresh, episode);
    add(fresh, "tr", { style: `height: ${(this.shown.length - first - rows.length) * ROW_HEIGHT}px` });
    body.replaceChildren(fresh);
  }

  #rearrange() {
    byId("list").scrollTop = 0;
    this.update();
  }

  #addRow(parent, episode) {
    const marks = ["dropped", "edited"].filter((mark) => episode[mark]).join(" ");
    const selected = episode.number === this.selected;
    const row = add(parent, "tr", { tabindex: 0, class: marks, "aria-selected": selected, "data-number": episode.number });
    add(row, "td", {}, episode.number);
    add(add(row, "td"), "span", { class: `end ${endOf(episode)}` }, endOf(episode));
    add(row, "td", {}, episode.steps);
    add(row, "td", {}, episode.total_reward === null ? "–" : +episode.total_reward.toPrecision(4));
    add(row, "td", { class: episode.takeover_steps ? "warm" : "dim" }, percent(takeoverOf(episode)));
    add(row, "td", { title: episode.task ?? "", class: "dim" }, episode.task ?? "");
    row.onclick = () => this.choose(episode.number);
    row.onkeydown = (event) => event.key === "Enter" && this.choose(episode.number);
  }
}
