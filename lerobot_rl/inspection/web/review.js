"use strict";

const POLL = 2000; // milliseconds
const embedded = JSON.parse(byId("data").textContent); // null if a server has the data
const list = new EpisodeList((number) => choose(number, true).catch(refuse));
const view = new EpisodeView(embedded ? null : edit, explainVideo);
const page = { tab: null, revision: "", listing: {}, run: "", toastTimer: 0, work: Promise.resolve() };

async function ask(path, query, options) {
  const response = await fetch(served(path, query), options).catch(() => {
    throw new Error("The server does not answer. If `lerobot-rl view` has ended, start it and open its new address.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function toast(text, kind = "") {
  Object.assign(setText("toast", text), { className: kind, hidden: false });
  clearTimeout(page.toastTimer);
  page.toastTimer = setTimeout(() => (byId("toast").hidden = true), kind ? 8000 : 2500);
}

function refuse(error) {
  toast(error.message, "refused");
}

async function explainVideo(address) {
  const response = embedded ? null : await fetch(address, { headers: { Range: "bytes=0-0" } }).catch(() => null);
  refuse(new Error(response && !response.ok ? await response.text() : "This browser cannot play the video."));
}

// Edits and refreshes take turns, so that an old list never replaces a newer one.
function inTurn(job) {
  return (page.work = page.work.catch(() => {}).then(job));
}

function edit(changes, done) {
  inTurn(async () => {
    await ask("edit", {}, { method: "POST", body: JSON.stringify(changes) });
    await refresh();
    toast(`Episode ${changes.episode} ${done}.`);
  }).catch(refuse);
}

function undo() {
  inTurn(async () => {
    const numbers = await ask("undo", {}, { method: "POST" });
    await refresh();
    toast(`Undid the last edit, of ${numbers.length === 1 ? `episode ${numbers[0]}` : plural(numbers.length, "episode")}.`);
  }).catch(refuse);
}

async function choose(number, withVideo) {
  list.selected = number;
  list.draw();
  const details = embedded ? list.find(number).details : await ask(`episodes/${number}`);
  if (!embedded && details.cameras.length) details.video = served(`films/${number}`);
  if (list.selected === number && list.find(number)) view.show(list.find(number), details, withVideo);
}

async function showListing(listing) {
  page.listing = listing;
  document.title = setText("name", listing.name).textContent;
  if (listing.episodes) {
    const before = JSON.stringify(list.find(list.selected));
    list.episodes = listing.episodes;
    showTab();
    list.update();
    showTotals(listing.episodes);
    const now = list.find(list.selected) ?? list.shown[0];
    if (now && JSON.stringify(now) !== before) await choose(now.number, Boolean(embedded));
  }
  showTab();
}

function showTotals(episodes) {
  const kept = episodes.filter((episode) => !episode.dropped);
  const sum = (name) => kept.reduce((total, episode) => total + episode[name], 0);
  const parts = [plural(kept.length, "episode"), plural(sum("steps"), "step")];
  if (sum("success")) parts.push(`${percent(sum("success") / kept.length)} successful`);
  if (sum("takeover_steps")) parts.push(`${percent(sum("takeover_steps") / sum("steps"))} taken over`);
  if (kept.length < episodes.length) parts.push(`${(episodes.length - kept.length).toLocaleString("en")} dropped`);
  setText("totals", episodes.length ? parts.join(" · ") : "");
}

function showTab() {
  const { has_run: hasRun, is_importing: isImporting, sections } = page.listing;
  const hasEpisodes = list.episodes.length > 0;
  const tab = page.tab ?? (hasRun && !hasEpisodes ? "run" : "episodes");
  for (const name of ["episodes", "run", "summary"]) {
    byId(name).hidden = name !== tab || (name === "episodes" && !hasEpisodes);
    byId(`${name}-tab`).setAttribute("aria-current", name === tab);
  }
  byId("run-tab").hidden = !hasRun;
  byId("summary-tab").hidden = !sections;
  byId("tabs").hidden = !hasRun && !sections;
  byId("undo").hidden = Boolean(embedded) || byId("episodes").hidden;
  byId("empty").hidden = tab !== "episodes" || hasEpisodes;
  setText("empty-title", isImporting ? "Importing…" : embedded ? "No episodes" : "No episodes yet");
  const waiting = "Each episode that is recorded into this folder appears here as soon as it ends.";
  setText("empty-hint", isImporting ? "This happens once. The terminal shows how far it is." : embedded ? "" : waiting);
}

async function refresh() {
  const listing = await ask("episodes", { known: page.revision });
  await showListing(listing);
  page.revision = listing.revision;
  if (byId("run").hidden) return;
  const run = await ask("run");
  if (JSON.stringify(run) !== page.run) showRun(run);
  page.run = JSON.stringify(run);
}

async function poll() {
  const trouble = await inTurn(refresh).then(() => "", (error) => error.message);
  setText("trouble", trouble).hidden = !trouble;
  setTimeout(poll, page.listing.is_importing ? POLL / 8 : POLL);
}

const press = (id) => () => byId(id).checkVisibility() && byId(id).click();
const KEYS = {
  arrowdown: () => list.advance(1), arrowup: () => list.advance(-1),
  arrowright: () => view.nudge(1), arrowleft: () => view.nudge(-1), " ": () => view.togglePlaying(),
  y: press("success"), n: press("failure"), d: press("drop"), z: press("undo"), "[": press("from-here"), "]": press("to-here"),
};

addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  const isForTarget = event.target.matches?.(event.key === " " ? "input, select, button, video" : "input, select");
  if (!action || isForTarget || event.ctrlKey || event.metaKey || byId("episodes").hidden) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
byId("undo").onclick = undo;
for (const name of ["episodes", "run", "summary"]) {
  byId(`${name}-tab`).onclick = () => {
    page.tab = name;
    showTab();
    if (!embedded) inTurn(refresh).catch(refuse);
  };
}

if (embedded) {
  showSummary(embedded.sections);
  showListing(embedded);
} else poll();
