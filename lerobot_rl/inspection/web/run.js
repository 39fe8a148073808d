"use strict";

// A run's scores, evaluation videos and curves. The videos are left alone while their list is, so they play on.
function showRun({ scores, videos, curves }) {
  byId("scores").replaceChildren();
  const score = (label, value, remark) => {
    const card = add(byId("scores"), "div", { class: "card" });
    add(card, "span", { class: "dim" }, label);
    add(card, "b", {}, value);
    add(card, "span", { class: "dim" }, remark);
  };
  if (scores?.success.length) {
    const [rate, low, high] = scores.success.map(Math.round);
    score("Success", `${rate}%`, `95% interval ${low}–${high}%`);
  }
  if (scores) score("Return", brief(scores.return), `mean of ${plural(scores.episodes, "episode")}`);
  if (curves.length) {
    const updates = Math.max(...curves.map((curve) => curve.steps.at(-1)));
    score("Updates", grouped(updates), "at the last row of metrics.csv");
  }

  const gallery = byId("videos");
  if (gallery.dataset.names !== JSON.stringify(videos)) {
    gallery.dataset.names = JSON.stringify(videos);
    gallery.replaceChildren();
    videos.forEach((name, place) => {
      const figure = add(gallery, "figure", { class: "card" });
      const src = served(`files/${name.split("/").map(encodeURIComponent).join("/")}`);
      add(figure, "video", { controls: "", playsinline: "", preload: place < 6 ? "metadata" : "none", src });
      add(figure, "figcaption", {}, name.replace(/^videos\//, ""));
    });
  }

  byId("curves").replaceChildren();
  for (const curve of curves) {
    const [start, stop] = [curve.steps[0], curve.steps.at(-1)];
    const labels = [grouped(start), plural(stop, "update")];
    drawPlot(byId("curves"), curve, { start, stop, labels, unit: "update" })(stop);
  }
}

function showSummary(sections) {
  for (const [title, lines] of Object.entries(sections)) {
    const card = add(byId("summary"), "div", { class: "card" });
    add(card, "h2", {}, title);
    const warns = title === "Warnings" && lines[0] !== "none";
    add(card, "pre", { class: warns ? "warm" : "" }, lines.join("\n"));
    if (warns) add(byId("summary-tab"), "span", { class: "warm" }, ` · ${plural(lines.length, "warning")}`);
  }
}
