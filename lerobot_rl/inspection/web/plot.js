"use strict";

const COLOURS = ["#5aa9ff", "#3ddc8b", "#ff7eb6", "#c7a4ff", "#4fe0e6", "#ff8f5e", "#e6e66b", "#b8c4d6", "#ff6b6b"];
const brief = (value) => (value === null ? "–" : String(+value.toPrecision(3)));

// Draws lines from `start` to `stop`, and returns a function that moves the cursor and the legend's values to a step.
// `takeovers` and `cuts` are pairs of steps to shade, and `seek` is told where the plot is pressed.
function drawPlot(parent, plot, { start = 0, stop, labels, takeovers = [], cuts = [], seek }) {
  const card = add(parent, "div", { class: "plot card" });
  const shown = plot.lines.length < plot.dimensions ? ` (${plot.lines.length} of ${plot.dimensions} dimensions)` : "";
  add(card, "h3", {}, plot.name + shown);
  const legend = add(card, "div", { class: "legend" });

  const values = plot.lines.flat().filter((value) => value !== null);
  const low = values.reduce((a, b) => Math.min(a, b), values[0] ?? 0);
  const high = values.reduce((a, b) => Math.max(a, b), low);
  const x = (step) => (stop > start ? (1000 * (step - start)) / (stop - start) : 500);
  const y = (value) => 95 - 90 * (high > low ? (value - low) / (high - low) : 0.5);

  const axes = add(card, "div", { class: "axes" });
  const range = add(axes, "div");
  for (const value of high > low ? [brief(high), brief(low)] : ["", brief(low), ""]) add(range, "span", {}, value);
  const svg = add(axes, "svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img" });
  const ends = add(axes, "div");
  for (const label of labels) add(ends, "span", {}, label);

  const shade = (kind) => ([from, to]) => add(svg, "rect", { x: x(from), width: x(to) - x(from), height: 100, class: kind });
  takeovers.forEach(shade("takeover"));
  const readings = plot.lines.map((line, dimension) => {
    const points = line.flatMap((value, i) => (value === null ? [] : `${x(plot.steps[i]).toFixed(1)},${y(value).toFixed(1)}`));
    const stroke = COLOURS[dimension % COLOURS.length];
    const drawn = points.length === 1 ? { points: `${points} ${points}`, class: "dot" } : { points: points.join(" ") };
    add(svg, "polyline", { ...drawn, stroke });
    const name = plot.names[dimension] ?? (plot.dimensions > 1 ? `[${dimension}]` : "value");
    return add(add(legend, "span", { style: `color: ${stroke}` }, name), "b");
  });
  cuts.filter(([from, to]) => to > from).forEach(shade("cut"));
  if (takeovers.length) add(legend, "span", { class: "takeover" }, "takeover");

  const cursor = add(svg, "line", { y1: 0, y2: 100 });
  const moveTo = (step) => {
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, x(step));
    const nearest = Math.max(0, plot.steps.findLastIndex((each) => each <= step));
    readings.forEach((reading, dimension) => (reading.textContent = brief(plot.lines[dimension][nearest])));
  };
  svg.onpointerdown = svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    const step = start + ((event.clientX - box.left) / box.width) * (stop - start);
    if (!seek) moveTo(step);
    else if (event.buttons) seek(step);
  };
  return moveTo;
}
