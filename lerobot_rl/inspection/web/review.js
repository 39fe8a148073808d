"use strict";

const POLL = 2000; // milliseconds
const embedded = JSON.parse(byId("data").textContent); // null if a server has the data
const saved = recall();
const page = {
  tab: saved.tab,
  listing: { is_importing: true },
  history: null,
  revision: "",
  run: "",
  open: null, // the row whose episode the player has, or is waiting for
  wanted: saved.episode, // to be opened once there are rows
  wantsVideo: Boolean(embedded),
  isStale: false, // whether the open episode's details must be fetched
  isFetching: false,
  toastTimer: 0,
  pending: 0,
  work: Promise.resolve(),
};
const table = new EpisodeTable();
const player = new Player(explainVideo);
const list = new EpisodeList(table, saved.filters, showSelection);
const view = new SelectionView(list, player, edit);

// What a reload keeps. A browser may refuse a page its storage.
function recall() {
  try {
    return JSON.parse(sessionStorage.getItem(location.href)) ?? {};
  } catch {
    return {};
  }
}

addEventListener("pagehide", () => {
  const episode = list.current?.number ?? page.wanted;
  const state = { tab: page.tab, episode, filters: list.filters.state, history: !byId("history").hidden };
  try {
    sessionStorage.setItem(location.href, JSON.stringify(state));
  } catch {}
});
addEventListener("beforeunload", (event) => page.pending && event.preventDefault());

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

// Edits and refreshes take turns, so that edits arrive in order and an old list never replaces a newer one.
function inTurn(job) {
  return (page.work = page.work.catch(() => {}).then(job));
}

// `job` is given a function that posts to the dataset that is shown now, and then refreshes the page.
async function save(job) {
  const dataset = page.listing.dataset;
  const post = (path, body) => ask(path, { dataset }, { method: "POST", body: JSON.stringify(body) }).finally(refresh);
  page.pending += 1;
  byId("saving").hidden = false;
  await inTurn(() => job(post)).catch(refuse);
  page.pending -= 1;
  byId("saving").hidden = !page.pending;
}

// `decide` is called when the edit's turn comes, and gives its `changes`, and words for when it is `done`.
function edit(rows, decide) {
  const episodes = rows.map((row) => row.number);
  save(async (post) => {
    const { changes, done } = decide();
    const { changed, warnings } = await post("edit", { episodes, ...changes });
    const text = changed ? `${capitalised(changed)}: ${done}.` : "Nothing changed.";
    toast([text, ...warnings].join(" "), warnings.length ? "warning" : "");
  });
}

// Undoes or redoes the edit that the history shows as next. The server refuses if another has come since.
function retrace(verb) {
  if (!byId(verb).checkVisibility()) return;
  save(async (post) => {
    const next = page.history[verb];
    if (!next) return toast(`There is nothing to ${verb}.`);
    await post(verb, { history: page.history.stamp });
    toast(`${verb === "undo" ? "Undid" : "Redid"}: ${inWords(next)}.`);
  });
}

function showSelection() {
  if (list.current !== page.open) {
    page.open = list.current;
    page.isStale = true;
    player.close();
  }
  fetchDetails();
  view.show({ refusal: page.listing.refusal, isFile: Boolean(embedded) });
}

// One request at a time, always for the episode that is open by then, so that a held key does not queue hundreds.
async function fetchDetails() {
  const row = page.open;
  if (!row || !page.isStale || page.isFetching) return;
  page.isStale = false;
  page.isFetching = true;
  const details = await detailsOf(row.number).catch((error) => error);
  page.isFetching = false;
  if (row === page.open) {
    if (details instanceof Error) player.explainAbsence(details.message);
    else player.show(details, page.wantsVideo);
    page.wantsVideo = true;
  }
  showSelection();
}

async function detailsOf(number) {
  if (embedded?.details[number]) return embedded.details[number];
  if (embedded) throw new Error(`Its plots are not in this page. Inspect it with episodes=[${number}], or raise html_episodes.`);
  const dataset = page.listing.dataset;
  const details = await ask(`episodes/${number}`, { dataset });
  return details.cameras.length ? { ...details, video: served(`films/${number}`, { dataset }) } : details;
}

function openFromHistory(number) {
  const row = table.rows.get(number);
  if (row) list.selectOne(row);
}

function showListing(listing) {
  const isOther = listing.dataset !== page.listing.dataset;
  page.listing = listing;
  document.title = setText("name", listing.name).textContent;
  setText("notices", listing.notices?.join("\n") ?? "").hidden = !listing.notices?.length;
  if (isOther) table.rows.clear();
  const wasEmpty = table.rows.size === 0;
  const hasOtherRows = listing.table ? table.update(listing.table) : false;
  showTab();
  if (!listing.table && !isOther) return;

  const isEdited = listing.history?.stamp !== page.history?.stamp;
  page.isStale ||= isEdited || Boolean(listing.table?.numbers.includes(page.open?.number));
  page.history = listing.history;
  if (listing.history && (isEdited || isOther)) showHistory(listing.history, openFromHistory);
  list.update(hasOtherRows || isOther);
  setText("totals", table.describe());
  if (wasEmpty && table.rows.size) {
    list.open(page.wanted);
    page.wanted = null;
  }
}

function showTab() {
  const { has_run: hasRun, is_importing: isImporting, sections } = page.listing;
  const hasEpisodes = table.rows.size > 0;
  const tab = page.tab ?? (hasRun && !hasEpisodes ? "run" : "episodes");
  for (const name of ["episodes", "run", "summary"]) {
    byId(name).hidden = name !== tab || (name === "episodes" && !hasEpisodes);
    byId(`${name}-tab`).setAttribute("aria-current", name === tab);
  }
  byId("run-tab").hidden = !hasRun;
  byId("summary-tab").hidden = !sections;
  byId("tabs").hidden = !hasRun && !sections;
  byId("checking").hidden = !page.listing.is_checking_frames;
  byId("retrace").hidden = byId("episodes").hidden;
  byId("empty").hidden = tab !== "episodes" || hasEpisodes;
  setText("empty-title", isImporting ? "Reading the episodes…" : embedded ? "No episodes" : "No episodes yet");
  const reading = "They are imported and measured once. The terminal shows how far it is.";
  const waiting = "Each episode that is recorded into this folder appears here as soon as it ends.";
  setText("empty-hint", isImporting ? reading : embedded ? "" : waiting);
}

function showHistoryPanel(isShown) {
  byId("history").hidden = !isShown;
  byId("history-toggle").setAttribute("aria-expanded", isShown);
}

async function refresh() {
  const listing = await ask("episodes", { known: page.revision });
  showListing(listing);
  page.revision = listing.revision;
  if (byId("run").hidden) return;
  const run = await ask("run");
  if (JSON.stringify(run) !== page.run) showRun(run);
  page.run = JSON.stringify(run);
}

async function poll() {
  const trouble = await inTurn(refresh).then(() => "", (error) => error.message);
  setText("trouble", trouble).hidden = !trouble;
  setTimeout(poll, page.listing.is_importing && !trouble ? POLL / 8 : POLL);
}

listenToKeys(list, player, view, retrace);
byId("undo").onclick = () => retrace("undo");
byId("redo").onclick = () => retrace("redo");
byId("history-toggle").onclick = () => showHistoryPanel(byId("history").hidden);
showHistoryPanel(Boolean(saved.history));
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
} else {
  showTab();
  poll();
}
