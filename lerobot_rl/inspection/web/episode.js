"use strict";

// One episode: its video, and plots whose cursors follow that. `edit` is null if nothing can be changed.
class EpisodeView {
  #episode = null;
  #details = null;
  #video = null;
  #cursors = [];
  #step = 0;

  constructor(edit, complain) {
    this.complain = complain;
    this.editable = Boolean(edit);
    for (const node of document.querySelectorAll(".edits")) node.hidden = !edit;
    const change = (changes, done) => edit({ episode: this.#episode.number, ...changes }, done);
    const trim = (start, last) => change({ keep: [start, last + 1] }, `keeps steps ${start} to ${last}`);
    const [start, last] = [byId("keep-start"), byId("keep-last")];
    byId("success").onclick = () => change({ success: true }, "is a success");
    byId("failure").onclick = () => change({ success: false }, "is a failure");
    byId("drop").onclick = () => change({ drop: !this.#episode.dropped }, this.#episode.dropped ? "is back" : "is dropped");
    byId("from-here").onclick = () => trim(this.#details.first + this.#step, +last.value);
    byId("to-here").onclick = () => trim(+start.value, this.#details.first + this.#step);
    byId("trim-form").onsubmit = (event) => {
      event.preventDefault();
      trim(+start.value, +last.value);
    };
    byId("task-form").onsubmit = (event) => {
      event.preventDefault();
      const task = byId("task").value.trim();
      byId("task").blur();
      change({ task: /^[0-9]{1,15}$/.test(task) ? +task : task }, task ? "has its new task" : "has no task");
    };
  }

  // A video that the server would have to encode is fetched only `withVideo`, or when its button is pressed.
  show(episode, details, withVideo) {
    const isNew = episode.number !== this.#episode?.number;
    [this.#episode, this.#details] = [episode, details];
    setText("title", `Episode ${episode.number}`);
    setText("outcome", endOf(episode)).className = `end ${endOf(episode)}`;
    setText("facts", plural(episode.steps, "step") + (details ? `, ${(episode.steps / details.fps).toFixed(1)} s` : ""));
    setText("task-text", `Task: ${episode.task}`).hidden = this.editable || episode.task === null;
    if (this.editable) this.#fillForms();
    if (isNew) this.#step = 0;
    if (isNew || (withVideo && !this.#video)) this.#showScreen(withVideo);
    this.#drawPlots();
  }

  togglePlaying() {
    if (!this.#video) byId("screen").firstChild?.click();
    else if (this.#video.paused) this.#video.play().catch(() => {});
    else this.#video.pause();
  }

  nudge(steps) {
    this.#seek(this.#step + steps);
  }

  #fillForms() {
    const [episode, { first, keep, length }] = [this.#episode, this.#details];
    const pressed = { success: episode.success, failure: endOf(episode) === "failure", drop: episode.dropped };
    for (const [id, value] of Object.entries(pressed)) byId(id).setAttribute("aria-pressed", value);
    byId("drop").firstChild.textContent = episode.dropped ? "Restore" : "Drop";
    byId("task").value = episode.task ?? "";
    for (const [id, value] of [["keep-start", keep[0]], ["keep-last", keep[1] - 1]]) {
      Object.assign(byId(id), { min: first, max: first + length - 1, value: first + value });
    }
  }

  #showScreen(withVideo, playing = false) {
    const [screen, details] = [byId("screen"), this.#details];
    this.#video?.removeAttribute("src");
    this.#video?.load(); // which ends its download
    this.#video = null;
    screen.replaceChildren();
    if (!details?.video) return;
    if (!withVideo) {
      add(screen, "button", {}, `▶  Play ${details.cameras.join(", ")}`).onclick = () => this.#showScreen(true, true);
      return;
    }
    const video = add(screen, "video", { controls: "", playsinline: "", title: details.cameras.join(", "), src: details.video });
    this.#video = video;
    Object.assign(video, { muted: true, autoplay: playing, currentTime: (this.#step + 0.5) / details.fps });
    const follow = () => {
      if (video !== this.#video) return;
      this.#moveTo(video.currentTime * details.fps);
      if (!video.paused) requestAnimationFrame(follow);
    };
    video.onplay = video.onseeked = follow;
    video.onerror = () => video === this.#video && this.complain(video.src);
  }

  #drawPlots() {
    const [plots, details] = [byId("plots"), this.#details];
    plots.replaceChildren();
    this.#cursors = [];
    if (!details) {
      const advice = `Inspect it with episodes=[${this.#episode.number}], or raise html_episodes.`;
      add(plots, "p", { class: "card dim" }, `Its plots are not in this page. ${advice}`);
      return;
    }
    const { length, first = 0, keep = [0, length], takeovers } = details;
    const options = {
      stop: length,
      labels: [`step ${first}`, first + length],
      takeovers,
      cuts: [[0, keep[0]], [keep[1], length]],
      seek: (step) => this.#seek(step),
    };
    this.#cursors = details.plots.map((plot) => drawPlot(plots, plot, options));
    this.#moveTo(this.#step);
  }

  #seek(step) {
    if (!this.#details) return;
    this.#moveTo(step);
    if (this.#video) this.#video.currentTime = (this.#step + 0.5) / this.#details.fps; // the middle of its frame
  }

  #moveTo(step) {
    this.#step = Math.min(Math.max(Math.floor(step), 0), this.#details.length - 1);
    for (const move of this.#cursors) move(this.#step);
  }
}
