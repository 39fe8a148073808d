"use strict";

const COLOURS = ["#5aa9ff", "#3ddc8b", "#ff7eb6", "#c7a4ff", "#4fe0e6", "#ff8f5e", "#e6e66b", "#b8c4d6", "#ff6b6b"];
const STRETCHES = 500; // of a long line, of each of which only the extremes are drawn
const hiddenLines = new Set(); // they stay hidden in other episodes

// Draws a column in as many panels as it takes for each line to have its own colour.
// Returns a function that moves the cursors, and the legends' values, to a step.
//
// `options` has the axis's `start`, `stop` and `labels`, and the `unit` of a position on it. `interventions` and
// `cuts` are pairs of steps to shade, and `seek` is told where a panel is pressed.
function drawPlot(parent, plot, options) {
  const lines = plot.lines.map((packed, dimension) => ({
    name: plot.names[dimension] ?? (plot.dimensions > 1 ? `[${dimension}]` : "value"),
    key: `${dimension} ${plot.name}`,
    values: unpackFloats(packed),
  }));
  const steps = plot.steps ?? Float64Array.from(lines[0].values, (_, place) => options.start + place * plot.stride);
  const perPanel = Math.ceil(lines.length / Math.ceil(lines.length / COLOURS.length));
  const panels = [];
  for (let first = 0; first < lines.length; first += perPanel) {
    const some = lines.slice(first, first + perPanel);
    const part = some.length < plot.dimensions ? ` (${first + 1}–${first + some.length} of ${plot.dimensions})` : "";
    panels.push(new Panel(parent, plot.name + part, steps, some, options));
  }
  return (step) => panels.forEach((panel) => panel.moveTo(step));
}

// The places of the points to draw: all, or the lowest and the highest of each stretch, so that no spike vanishes.
function placesToDraw(values) {
  const width = Math.ceil(values.length / STRETCHES);
  const places = [];
  for (let start = 0; start < values.length; start += width) {
    let low = -1;
    let high = -1;
    for (let place = start; place < Math.min(start + width, values.length); place++) {
      if (!Number.isFinite(values[place])) continue;
      if (low < 0 || values[place] < values[low]) low = place;
      if (high < 0 || values[place] > values[high]) high = place;
    }
    if (low >= 0) places.push(Math.min(low, high));
    if (low !== high) places.push(Math.max(low, high));
  }
  return places;
}

function nearestPlace(steps, step) {
  let low = 0;
  let high = steps.length - 1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

class Panel {
  constructor(parent, title, steps, lines, { start, stop, labels, unit, interventions = [], cuts = [], seek }) {
    Object.assign(this, { steps, lines, unit });
    this.x = (step) => (stop > start ? (1000 * (step - start)) / (stop - start) : 500);
    const card = add(parent, "div", { class: "plot card" });
    const heading = add(card, "div", { class: "plot-heading" });
    add(heading, "h3", {}, title);
    this.position = add(heading, "span", { class: "position dim" });
    const legend = add(card, "div", { class: "legend" });
    const axes = add(card, "div", { class: "axes" });
    this.range = add(axes, "div");
    const svg = add(axes, "svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img" });
    const ends = add(axes, "div");
    for (const label of labels) add(ends, "span", {}, label);

    const shade = (kind, [from, to]) => {
      if (to > from) add(svg, "rect", { x: this.x(from), width: this.x(to) - this.x(from), height: 100, class: kind });
    };
    for (const stretch of interventions) shade("intervention", stretch);
    lines.forEach((line, place) => this.#addLine(line, COLOURS[place], svg, legend));
    for (const stretch of cuts) shade("cut", stretch);
    if (interventions.length) add(legend, "span", { class: "intervention" }, "intervention");
    this.cursor = add(svg, "line", { y1: 0, y2: 100 });
    this.#drawLines();

    svg.onpointerdown = svg.onpointermove = (event) => {
      const box = svg.getBoundingClientRect();
      const step = start + ((event.clientX - box.left) / box.width) * (stop - start);
      if (!seek) this.moveTo(step);
      else if (event.buttons) seek(step);
    };
  }

  moveTo(step) {
    const place = nearestPlace(this.steps, step);
    for (const name of ["x1", "x2"]) this.cursor.setAttribute(name, this.x(this.steps[place]));
    this.position.textContent = `${this.unit} ${grouped(this.steps[place])}`;
    for (const line of this.lines) line.reading.textContent = brief(line.values[place]);
  }

  #addLine(line, colour, svg, legend) {
    line.places = placesToDraw(line.values);
    line.drawn = add(svg, "polyline", { stroke: colour, class: line.places.length === 1 ? "dot" : "" });
    const hint = "Click to hide or show it; with Shift, to show it alone";
    line.button = add(legend, "button", { style: `color: ${colour}`, title: hint }, line.name);
    line.reading = add(line.button, "b");
    line.button.onclick = (event) => {
      if (event.shiftKey) this.#showAlone(line);
      else if (!hiddenLines.delete(line.key)) hiddenLines.add(line.key);
      this.#drawLines();
    };
  }

  // Or all again, if it is alone already.
  #showAlone(line) {
    const others = this.lines.filter((each) => each !== line);
    const isAlone = !hiddenLines.has(line.key) && others.every((each) => hiddenLines.has(each.key));
    for (const each of this.lines) hiddenLines.delete(each.key);
    if (!isAlone) for (const each of others) hiddenLines.add(each.key);
  }

  // The visible lines fill the panel's height.
  #drawLines() {
    const visible = this.lines.filter((line) => !hiddenLines.has(line.key));
    const values = visible.flatMap((line) => line.places.map((place) => line.values[place]));
    const low = Math.min(...values);
    const high = Math.max(...values);
    const y = (value) => 95 - 90 * (high > low ? (value - low) / (high - low) : 0.5);
    this.range.replaceChildren();
    for (const label of high > low ? [brief(high), brief(low)] : ["", brief(low), ""]) add(this.range, "span", {}, label);
    for (const line of this.lines) {
      const places = visible.includes(line) ? line.places : [];
      const points = places.map((place) => `${this.x(this.steps[place]).toFixed(1)},${y(line.values[place]).toFixed(1)}`);
      line.drawn.setAttribute("points", (points.length === 1 ? [points, points] : points).join(" "));
      line.button.setAttribute("aria-pressed", visible.includes(line));
    }
  }
}
