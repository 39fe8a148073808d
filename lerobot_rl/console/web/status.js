"use strict";

const WORDS = { policy: "POLICY", you: "YOU", reset: "RESET", countdown: "RESET", offline: "OFFLINE" };
const LINK_WORDS = { connecting: "connecting", connected: "linked", lost: "NO LINK" };
const OVER = ["stopping", "ended", "fault", "offline"];
const OUTCOMES = { true: "good", false: "bad", null: "unjudged" };
const RECENT = 20; // episodes, as on the board
const NEAR_LIMIT = 10; // degrees below the limit at which a motor is shown as warm

function showBanner({ phase, note, countdown }) {
  if (byId("banner").dataset.phase !== phase) {
    byId("banner").dataset.phase = phase;
    document.title = `${setText("word", WORDS[phase] ?? "STOPPED").textContent} · Console`;
  }
  setText("note", note);
  setText("countdown", countdown ?? "");
  document.body.classList.toggle("stale", OVER.includes(phase) && phase !== "stopping");
}

function showState(state) {
  const { episode, fps, task } = state;
  const isJudged = state.command !== "teleoperate";
  const seconds = fps ? episode.steps / fps : 0;
  showBanner(state);
  for (const node of document.querySelectorAll(".judged")) node.hidden = !isJudged;
  byId("takeover-card").hidden = !isJudged || state.drives_throughout || !state.may_drive;
  const place = state.to_go ? ` · ${state.to_go} to go` : "";
  byId("clock").hidden = OVER.includes(state.phase);
  setText("number", isJudged ? `Episode ${episode.number}` : "Not recording");
  setText("place", place);
  setText("time", `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`);
  byId("progress").style.width = percent(state.step_limit ? Math.min(episode.steps / state.step_limit, 1) : 0);
  Object.assign(setText("task", task ?? ""), { hidden: task === null, title: task ?? "" });
  showRates(state);
  showHealth(state);
  showButtons(state, isJudged);
}

function showRates({ recent, episode }) {
  const counted = recent.some((each) => each.number === episode.number) ? recent : [...recent, episode];
  const sum = (episodes, name) => episodes.reduce((total, each) => total + each[name], 0);
  const steps = sum(counted, "steps");
  const judged = recent.filter((each) => each.success !== null);
  setText("success-rate", judged.length ? percent(sum(judged, "success") / judged.length) : "–");
  setText("takeover-rate", steps ? percent(sum(counted, "taken_over") / steps) : "–");
  showHistory("outcomes", recent, (each) => ({ class: OUTCOMES[each.success] }));
  showHistory("takeovers", recent, (each) => ({ class: "warm", style: `--share: ${percent(each.taken_over / each.steps)}` }));
}

function showHistory(id, episodes, attributesOf) {
  const [strip, key] = [byId(id), JSON.stringify(episodes)];
  if (strip.dataset.key === key) return;
  strip.dataset.key = key;
  strip.replaceChildren();
  for (let place = 0; place < RECENT; place++) {
    const episode = episodes[place];
    add(strip, "i", episode ? { ...attributesOf(episode), title: `Episode ${episode.number}` } : {});
  }
}

function showHealth({ steps, late_steps: late, fps, temperatures, max_temperature: limit, link }) {
  setText("late", late.toLocaleString("en")).className = late > 0.01 * steps ? "warm" : "";
  setText("late-of", `of ${steps.toLocaleString("en")}` + (fps ? ` at ${fps} fps` : ""));

  const [motors, key] = [Object.entries(temperatures), JSON.stringify(temperatures)];
  const heatOf = (degrees) => (degrees >= limit ? "bad" : degrees >= limit - NEAR_LIMIT ? "warm" : "");
  if (motors.length && byId("motors").dataset.key !== key) {
    const hottest = Math.max(...Object.values(temperatures));
    byId("heat-card").hidden = false;
    byId("motors").dataset.key = key;
    byId("motors").replaceChildren();
    setText("heat", `${hottest} °C`).className = heatOf(hottest);
    for (const [joint, degrees] of motors) add(byId("motors"), "span", { title: joint, class: heatOf(degrees) }, `${degrees}°`);
  }

  byId("link-card").hidden = !link;
  if (!link) return;
  byId("link-card").classList.toggle("lost", link.state === "lost");
  setText("link", LINK_WORDS[link.state]).className = link.state === "connected" ? "good" : "";
  const rate = link.state === "connected" ? `${link.updates_per_s} updates/s, ` : "";
  setText("link-detail", `${rate}${plural(link.backlog, "episode")} to send`);
}

function showButtons(state, isJudged) {
  const { phase, last } = state;
  const isLive = !OVER.includes(phase);
  const isDriving = ["you", "policy"].includes(phase);
  const enabled = {
    start: ["ready", "paused", "reset"].includes(phase),
    success: state.can_judge,
    failure: state.can_judge,
    rerecord: state.can_judge,
    pause: isDriving || ["reset", "countdown"].includes(phase),
    stop: true,
    takeover: isDriving,
    correct: true,
  };
  for (const [id, value] of Object.entries(enabled)) byId(id).disabled = !(isLive && value);
  byId("takeover").hidden = !state.may_drive || state.drives_throughout || !["browser", "keyboard", "leader"].includes(state.teleop);
  setText("takeover-label", phase === "you" ? "Hand back" : "Take over");
  byId("correct").hidden = !(isJudged && last);
  if (last) setText("correct-label", `Make episode ${last.number} a ${last.success ? "failure" : "success"}`);
  byId("keys").hidden = state.teleop !== "browser" || !state.may_drive;
}
