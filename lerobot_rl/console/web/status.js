"use strict";

const WORDS = { policy: "POLICY", you: "YOU", reset: "RESET", countdown: "RESET", learning: "LEARNING", scene: "SCENE", offline: "OFFLINE" };
const LINK_WORDS = { connecting: "connecting", connected: "linked", lost: "NO LINK", closed: "done" };
const ACTIVITIES = { offline: "updating", waiting: "idle", scoring: "evaluating", saving: "finishing" };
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
  byId("clock").hidden = OVER.includes(state.phase) || state.phase === "learning";
  setText("number", isJudged ? `${state.is_scoring ? "Trial" : "Episode"} ${episode.number ?? "–"}` : "Not recording");
  setText("place", (isAided(state, episode) ? " · aided" : "") + place);
  setText("time", `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`);
  const [done, due] = state.phase === "learning" ? [state.learner.updates, state.learner.updates_due] : [episode.steps, state.step_limit];
  byId("progress").style.width = percent(due ? Math.min(done / due, 1) : 0);
  Object.assign(setText("task", task ?? ""), { hidden: task === null, title: task ?? "" });
  showRates(state);
  showHealth(state);
  showLearner(state);
  showUnanswered(state);
  showButtons(state, isJudged);
}

// A trial in which the operator drove says nothing of the policy.
const isAided = (state, episode) => state.is_scoring && episode.taken_over > 0;

function showUnanswered({ unanswered, phase }) {
  const when = phase === "learning" ? "the updates end" : "this move ends";
  const text = unanswered ? `${byId(unanswered).firstChild.textContent}: waiting until ${when}` : "";
  setText("unanswered", text).hidden = !unanswered;
}

function showRates(state) {
  const { recent, episode } = state;
  const counted = recent.some((each) => each.position === episode.position) ? recent : [...recent, episode];
  const sum = (episodes, name) => episodes.reduce((total, each) => total + each[name], 0);
  const steps = sum(counted, "steps");
  const judged = recent.filter((each) => each.success !== null && !isAided(state, each));
  setText("success-rate", judged.length ? percent(sum(judged, "success") / judged.length) : "–");
  setText("takeover-rate", steps ? percent(sum(counted, "taken_over") / steps) : "–");
  showHistory("outcomes", recent, (each) => ({ class: isAided(state, each) ? "aided" : OUTCOMES[each.success] }));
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

function showHealth({ steps, late_steps: late, fps, temperatures, max_temperature: limit }) {
  byId("late-card").hidden = late === null;
  setText("late", late?.toLocaleString("en") ?? "").className = late > 0.01 * steps ? "warm" : "";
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
}

function showLearner({ link, learner }) {
  byId("link-card").hidden = !(link || learner);
  if (!(link || learner)) return;
  const isLost = link?.state === "lost";
  const word = learner ? (ACTIVITIES[learner.activity] ?? learner.activity) : LINK_WORDS[link.state];
  byId("link-card").classList.toggle("lost", isLost);
  setText("link", word).className = learner ? "good" : "";
  const backlog = link && (link.backlog || isLost) ? [`${plural(link.backlog, "episode")} to send`] : [];
  const steps = learner?.online_steps ? [learner.env_steps, learner.online_steps].map(grouped) : [];
  setText("link-detail", ["offline", "updating"].includes(learner?.activity) ? learner.text : "");
  setText("collected", [...(steps.length ? [`${steps.join(" of ")} steps`] : []), ...backlog].join(", "));
}

function showButtons(state, isJudged) {
  const { phase, last } = state;
  const isLive = !OVER.includes(phase);
  const isDriving = ["you", "policy"].includes(phase);
  const enabled = {
    start: ["ready", "paused", "reset", "scene"].includes(phase),
    success: state.can_judge,
    failure: state.can_judge,
    rerecord: state.can_judge,
    pause: isDriving || ["reset", "countdown"].includes(phase) || (phase === "learning" && !state.link && state.steps > 0),
    stop: true,
    takeover: isDriving,
    correct: !state.is_winding_down,
  };
  for (const [id, value] of Object.entries(enabled)) byId(id).disabled = !(isLive && value);
  byId("takeover").hidden = !state.may_drive || state.drives_throughout || !["browser", "keyboard", "leader"].includes(state.teleop);
  setText("takeover-label", phase === "you" ? "Hand back" : "Take over");
  byId("correct").hidden = !(isJudged && last);
  if (last) setText("correct-label", `Make ${state.is_scoring ? "trial" : "episode"} ${last.number} a ${last.success ? "failure" : "success"}`);
  byId("keys").hidden = byId("touch").hidden = state.teleop !== "browser" || !state.may_drive;
}
