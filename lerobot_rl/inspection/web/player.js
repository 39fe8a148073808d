"use strict";

// An episode's video and plots, and the one cursor that they share. Steps go by their recorded `frame_id`.
class Player {
  details = null; // null while those of the open episode are on their way
  step = 0;
  #video = null;
  #cursors = [];
  #playing = null; // without a video, the time and the step at which it began
  #playsWhenShown = false;

  constructor(complain) {
    this.complain = complain;
    byId("play").onclick = () => this.togglePlaying();
    byId("position").oninput = () => this.#seek(+byId("position").value);
  }

  // What is left of the last episode holds its place, greyed out, so that the page does not jump.
  close() {
    this.details = null;
    this.#playing = null;
    this.#playsWhenShown = false;
    this.#dropVideo();
    this.#showPlaying();
    byId("episode").classList.add("waiting");
  }

  // A video that the server would have to encode is fetched only `withVideo`, or when it is played.
  show(details, withVideo) {
    if (!this.details) this.step = details.keep[0];
    this.details = details;
    byId("episode").classList.remove("waiting");
    byId("player").hidden = false;
    byId("screen").hidden = !details.video;
    Object.assign(byId("position"), { min: details.first, max: this.#last });
    if (details.video && !this.#video) this.#showScreen(withVideo);
    this.#drawPlots();
    if (this.#playsWhenShown) this.togglePlaying();
  }

  explainAbsence(text) {
    this.close();
    byId("episode").classList.remove("waiting");
    byId("player").hidden = true;
    byId("plots").replaceChildren();
    add(byId("plots"), "p", { class: "card dim" }, text);
  }

  togglePlaying() {
    this.#playsWhenShown = !this.details && !this.#playsWhenShown;
    if (!this.details) return;
    if (this.details.video && !this.#video) this.#showScreen(true);
    if (this.#isPlaying) return this.#pause();
    if (this.step === this.#last) this.#seek(this.details.first);
    if (this.#video) return void this.#video.play().catch(() => {});
    this.#playing = { time: performance.now(), step: this.step };
    this.#runWithoutVideo(this.#playing);
  }

  nudge(steps) {
    this.#pause();
    this.#seek(this.step + steps);
  }

  get #last() {
    return this.details.first + this.details.length - 1;
  }

  get #isPlaying() {
    return this.#video ? !this.#video.paused : Boolean(this.#playing);
  }

  #pause() {
    this.#video?.pause();
    this.#playing = null;
    this.#showPlaying();
  }

  #showPlaying() {
    byId("play").setAttribute("aria-pressed", this.#isPlaying);
  }

  #runWithoutVideo(playing) {
    if (playing !== this.#playing) return;
    this.#moveTo(playing.step + ((performance.now() - playing.time) / 1000) * this.details.playback_fps);
    this.#showPlaying();
    if (this.step === this.#last) this.#pause();
    else requestAnimationFrame(() => this.#runWithoutVideo(playing));
  }

  #dropVideo() {
    const video = this.#video;
    this.#video = null;
    video?.removeAttribute("src");
    video?.load(); // which ends its download
    byId("screen").replaceChildren();
  }

  #showScreen(withVideo) {
    const { cameras, video: src } = this.details;
    this.#dropVideo();
    if (!withVideo) {
      add(byId("screen"), "button", {}, `▶  Play ${cameras.join(", ")}`).onclick = () => this.togglePlaying();
      return;
    }
    const video = add(byId("screen"), "video", { playsinline: "", title: cameras.join(", "), src });
    this.#video = video;
    video.muted = true;
    this.#seek(this.step);
    const follow = () => {
      if (video !== this.#video) return;
      this.#moveTo(this.details.first + video.currentTime * this.details.playback_fps);
      this.#showPlaying();
    };
    const followWhilePlaying = () => {
      follow();
      if (video === this.#video && !video.paused) requestAnimationFrame(followWhilePlaying);
    };
    video.onplay = followWhilePlaying;
    video.onseeked = video.onpause = follow;
    video.onclick = () => this.togglePlaying();
    video.ondblclick = () => (document.fullscreenElement ? document.exitFullscreen() : video.requestFullscreen());
    video.onerror = () => video === this.#video && this.complain(video.src);
  }

  #drawPlots() {
    const { first, keep, interventions, plots } = this.details;
    const stop = this.#last + 1;
    const options = {
      start: first,
      stop,
      labels: [grouped(first), grouped(this.#last)],
      unit: "step",
      interventions,
      cuts: [[first, keep[0]], [keep[1], stop]],
      seek: (step) => this.#seek(step),
    };
    byId("plots").replaceChildren();
    this.#cursors = plots.map((plot) => drawPlot(byId("plots"), plot, options));
    this.#moveTo(this.step);
  }

  #seek(step) {
    if (!this.details) return;
    this.#moveTo(step);
    const frame = this.step - this.details.first + 0.5; // its middle
    if (this.#video) this.#video.currentTime = frame / this.details.playback_fps;
    if (this.#playing) Object.assign(this.#playing, { time: performance.now(), step: this.step });
  }

  #moveTo(step) {
    const { first, fps } = this.details;
    this.step = Math.min(Math.max(Math.floor(step), first), this.#last);
    byId("position").value = this.step;
    setText("step", `step ${grouped(this.step)}` + (fps ? ` · ${(this.step / fps).toFixed(1)} s` : ""));
    for (const move of this.#cursors) move(this.step);
  }
}
