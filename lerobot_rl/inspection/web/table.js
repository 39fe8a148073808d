"use strict";

const FLAGS = ["idle", "jerky", "frozen", "black", "long", "short", "duplicate", "outlier"];

// Four significant digits, or a large number's whole part.
function brief(value) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return String(size >= 1e4 ? Math.round(value) : +value.toPrecision(4));
}

// Floats arrive as their bytes in base64, which is quick on both sides and keeps NaN.
function unpackFloats(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < letters.length; i++) bytes[i] = letters.charCodeAt(i);
  return new Float32Array(bytes.buffer);
}

function unpackColumn(column) {
  if (typeof column === "string") return unpackFloats(column);
  return column.codes ? column.codes.map((code) => column.values[code]) : column;
}

// The page's copy of `replay.table(dropped=True)`. A row stays the same object when its values change.
class EpisodeTable {
  rows = new Map(); // by episode number
  measures = [];

  // Takes on a whole table, or the rows that have changed. Returns whether any episode came or went.
  update({ is_whole: isWhole, numbers, gone, columns, measures }) {
    const named = Object.entries(columns).map(([name, column]) => [name, unpackColumn(column)]);
    const listed = new Set(isWhole ? numbers : []);
    const removed = isWhole ? [...this.rows.keys()].filter((number) => !listed.has(number)) : gone;
    for (const number of removed) this.rows.delete(number);
    const before = this.rows.size;
    const blank = { number: 0, rank: null, ...Object.fromEntries(named.map(([name]) => [name, null])) };
    numbers.forEach((number, place) => {
      const row = this.rows.get(number) ?? { ...blank, number };
      for (const [name, values] of named) row[name] = values[place];
      this.rows.set(number, row);
    });
    this.measures = measures;
    return removed.length > 0 || this.rows.size > before;
  }

  describe() {
    const sums = { kept: 0, steps: 0, interventions: 0, flagged: 0, success: 0, failure: 0, unjudged: 0 };
    for (const row of this.rows.values()) {
      if (row.dropped) continue;
      sums.kept += 1;
      sums.steps += row.steps;
      sums.interventions += row.interventions;
      sums.flagged += row.flags.length > 0;
      sums[row.outcome] += 1;
    }
    const parts = [plural(sums.kept, "episode"), plural(sums.steps, "step")];
    if (sums.success) parts.push(`${grouped(sums.success)} successful`);
    if (sums.failure) parts.push(`${grouped(sums.failure)} failed`);
    if (sums.unjudged) parts.push(`${grouped(sums.unjudged)} unjudged`);
    if (sums.interventions) parts.push(`${percent(sums.interventions / sums.steps)} interventions`);
    if (sums.flagged) parts.push(`${grouped(sums.flagged)} flagged`);
    if (sums.kept < this.rows.size) parts.push(`${grouped(this.rows.size - sums.kept)} dropped`);
    return this.rows.size ? parts.join(" · ") : "";
  }
}

const statusOf = (row) => (row.dropped ? "dropped" : row.outcome);

function measureOf(row, name) {
  if (name !== "interventions") return row[name];
  return row.steps ? row.interventions / row.steps : 0;
}

const measureText = (row, name) => (name === "interventions" ? percent : brief)(measureOf(row, name));
